"""What ``tta-plugin backtest`` and ``tta-plugin forecast`` do."""

import os
import sys
from argparse import Namespace
from typing import Any

import pandas as pd

from . import backtesting
from .data.files import Spelling, as_csv, read_file, write_file
from .data.frames import Columns
from .data.tables import find_column
from .persistence import folder
from .predictor import TTAPredictor

ARGUMENTS = (
    "adapter", "prediction_length", "context_length", "model", "freq", "id_column", "timestamp_column",
    "target_column", "future_covariates", "holidays", "duplicates", "max_gap",
)  # fmt: skip


def backtest(args: Namespace) -> None:
    arguments = _prepare(args, args.report, args.output)
    df, future = _read(args, arguments)
    if future is not None:
        keys = (find_column(df, "id_column", args.id_column), arguments["timestamp_column"])
        target = find_column(df, "target_column", args.target_column)
        arguments.setdefault("future_covariates", [name for name in future if name not in (*keys, target)])
    result = backtesting.backtest(
        _new_predictor(args, arguments),
        df,
        n_windows=args.n_windows,
        start=args.start,
        step=args.step,
        compare=args.compare,
        keep_forecasts=args.output is not None,
    )
    print(result)
    if args.report:
        result.to_html(args.report)
    if args.output:
        write_file(result.forecasts, args.output)


def forecast(args: Namespace) -> None:
    arguments = _prepare(args, args.output)
    args.state.mkdir(parents=True, exist_ok=True)
    with folder.locked(args.state):
        resumes = (args.state / folder.HEADER).exists()
        saved = folder.read_header(args.state)["arguments"] if resumes else {}
        arguments = {
            name: saved[name] for name in ("id_column", "target_column") if saved.get(name)
        } | arguments
        df, future = _read(args, arguments)
        if resumes:
            predictor = TTAPredictor.load(
                args.state, args.base, on_base_change=args.on_base_change, **arguments
            )
        else:
            predictor = _new_predictor(args, arguments)
        table = predictor.predict_df(*(_with_known_ids(each, predictor, arguments) for each in (df, future)))
        if args.output:
            write_file(table, args.output)
        else:
            sys.stdout.buffer.write(as_csv(table).encode())
        predictor.save(args.state)
    counts = table["status"].value_counts() // predictor.prediction_length
    print(", ".join(f"{count} {status}" for status, count in counts.items()), file=sys.stderr)


def _prepare(args: Namespace, *outputs: Any) -> dict[str, Any]:
    """The predictor's arguments that were given. A bad output path is refused before any work is done."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    written = [path.resolve() for path in outputs if path]
    if len(set(written)) < len(written):
        raise ValueError(f"{outputs[0]} is named for two outputs, and one would overwrite the other.")
    for path in filter(None, outputs):
        if folder.belongs_to_a_state(path, getattr(args, "state", None)):
            raise ValueError(f"{path} is part of a saved state, and would be overwritten.")
        if not path.parent.is_dir() or path.is_dir():
            raise ValueError(f"{path} cannot be written: it is a folder, or its folder does not exist.")
        if path.resolve() in {given.resolve() for given in (args.file, args.future) if given}:
            raise ValueError(f"{path} is an input, and would be overwritten.")
    arguments = {name: getattr(args, name) for name in ARGUMENTS if getattr(args, name) is not None}
    if arguments.get("freq", "").isdigit():
        arguments["freq"] = int(arguments["freq"])
    return arguments


def _read(args: Namespace, arguments: dict[str, Any]) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    """The data and the future covariates. Notes the time column in ``arguments``."""
    columns = Columns(
        arguments.get("id_column"), args.timestamp_column, covariates=tuple(args.future_covariates or ())
    )
    spelling = Spelling(args.encoding, args.decimal, args.date_format, args.timezone)
    df, arguments["timestamp_column"] = read_file(args.file, columns, spelling)
    if args.future is None:
        return df, None
    future, time = read_file(args.future, columns, spelling)
    return df, future.rename(columns={time: arguments["timestamp_column"]})


def _new_predictor(args: Namespace, arguments: dict[str, Any]) -> TTAPredictor:
    if args.base is None:
        raise ValueError("Name the forecaster with --base, such as --base seasonal-naive.")
    return TTAPredictor(args.base, **arguments)


def _with_known_ids(df: pd.DataFrame | None, predictor: TTAPredictor, arguments: dict[str, Any]) -> Any:
    """A CSV's ids are text, and must find the series that the state knows by a number."""
    column = None if df is None else find_column(df, "id_column", arguments.get("id_column"))
    if df is None or column is None:
        return df
    known = {str(id): id for id in predictor.ids}
    return df.assign(
        **{str(column): df[column].map({id: known.get(str(id), id) for id in df[column].unique()})}
    )
