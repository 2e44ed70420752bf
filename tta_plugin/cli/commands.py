"""What the commands do."""

import sys
from collections.abc import Hashable
from dataclasses import fields
from pathlib import Path
from typing import Any

import pandas as pd

from .. import backtesting
from ..data.columns import Columns, listed, spelled_like
from ..data.tables import to_pandas
from ..diagnostics.wording import as_text, printable
from ..io.files import as_csv, read_file, read_parents, write_file
from ..persistence import folder
from ..persistence.plain import from_plain
from ..predictor import TTAPredictor
from .options import Arguments, Job

COLUMNS = ("id_column", "timestamp_column", "target_column")
WORST_SERIES = 5


def backtest(job: Job, report: Path | None, options: dict[str, Any]) -> None:
    _require_writable(job, None, report, job.output)
    arguments = _arguments(job)
    columns = _columns(arguments)
    df, future = _read(job, columns)
    if future is not None:
        keys = (*columns.ids_in(df), *columns.times_in(df), *columns.targets_in(df))
        shared = (name for column in future for name in spelled_like(df, (column,)))
        arguments.setdefault("future_covariates", [name for name in shared if name not in keys])
    result = backtesting.backtest(_new(arguments), df, keep_forecasts=job.output is not None, **options)
    print(result)
    if report:
        result.to_html(report)
    if job.output:
        write_file(result.forecasts, job.output)


def forecast(job: Job, state: Path, on_base_change: Any, options: dict[str, Any]) -> None:
    _require_writable(job, state, job.output)
    arguments = _arguments(job)
    state.mkdir(parents=True, exist_ok=True)
    with folder.locked(state):
        resumes = (state / folder.HEADER).exists()
        saved = folder.read_header(state)["arguments"] if resumes else {}
        columns = _columns({name: from_plain(saved.get(name)) for name in COLUMNS} | arguments)
        frames = _read(job, columns)
        if job.timestamp_column is None and not spelled_like(frames[0], listed(columns.time)):
            arguments["timestamp_column"] = None  # this file has another than the saved one
        if resumes:
            predictor = TTAPredictor.load(state, on_base_change=on_base_change, **arguments)
        else:
            predictor = _new(arguments)
        table = predictor.predict_df(*(_with_known_ids(df, predictor, columns) for df in frames), **options)
        if job.output:
            write_file(table, job.output)
        else:
            sys.stdout.buffer.write(as_csv(table).encode())
        predictor.save(state)
    counts = table["status"].value_counts() // (predictor.prediction_length * options.get("num_samples", 1))
    print(", ".join(f"{count} {status}" for status, count in counts.items()), file=sys.stderr)


def report(state: Path, metric: str, base: list[str] | None) -> None:
    found = TTAPredictor.load(state, base).report(metric)
    print(found)
    losing = found.by_series[found.by_series["recent gain"] < 0].nsmallest(WORST_SERIES, "recent gain")
    if len(losing):
        table = losing.loc[:, :"recent gain"].rename(index=printable)
        print("\n" + as_text([], [("The series that have lately lost most", table)]))


def reset(state: Path, ids: list[str], base: list[str] | None) -> None:
    with folder.locked(state):
        predictor = TTAPredictor.load(state, base)
        known = {",".join(map(str, _parts(id))): id for id in predictor.ids}
        predictor.reset([known.get(id, id) for id in ids]).save(state)
    print(f"Forgot {len(set(ids)):,} series. {len(predictor.ids):,} remain.", file=sys.stderr)


def _require_writable(job: Job, state: Path | None, *outputs: Path | None) -> None:
    """A bad output path is refused before any work is done."""
    written = [path.resolve() for path in outputs if path]
    if len(set(written)) < len(written):
        raise ValueError(f"{outputs[0]} is named for two outputs, and one would overwrite the other.")
    for path in filter(None, outputs):
        if folder.belongs_to_a_state(path, state):
            raise ValueError(f"{path} is part of a saved state, and would be overwritten.")
        if not path.parent.is_dir() or path.is_dir():
            raise ValueError(f"{path} cannot be written: it is a folder, or its folder does not exist.")
        if path.resolve() in {given.resolve() for given in (job.file, job.future, job.hierarchy) if given}:
            raise ValueError(f"{path} is an input, and would be overwritten.")


def _arguments(job: Job) -> dict[str, Any]:
    """The predictor's arguments that were given, as it takes them."""
    given = {each.name: value for each in fields(Arguments) if (value := getattr(job, each.name)) is not None}
    given |= {name: given[name][0] for name in COLUMNS if len(given.get(name, ())) == 1}
    if job.freq and job.freq.isdigit():
        given["freq"] = int(job.freq)
    if job.quantile_levels:
        given["quantile_levels"] = [_number(level, "--quantiles") for level in _split(job.quantile_levels)]
    if job.bounds:
        given["bounds"] = tuple(
            None if end.lower() == "none" else _number(end, "--bounds") for end in job.bounds
        )
    if job.holidays:
        days = _split(job.holidays)
        given["holidays"] = days[0] if len(days) == 1 and days[0][:1].isalpha() else days
    if job.hierarchy:
        given["hierarchy"] = read_parents(job.hierarchy, job.encoding)
    return given


def _split(values: list[str]) -> list[str]:
    return [part.strip() for value in values for part in value.split(",")]


def _number(text: str, flag: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"{flag} takes numbers, not {text!r}.") from None


def _columns(arguments: dict[str, Any]) -> Columns:
    return Columns(
        arguments.get("id_column"), arguments.get("timestamp_column"), arguments.get("target_column")
    )


def _read(job: Job, columns: Columns) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    """The data, and the future covariates, whose time column may have another name."""
    df = to_pandas(read_file(job.file, columns, job.encoding, job.decimal))
    if job.future is None:
        return df, None
    return df, to_pandas(read_file(job.future, columns, job.encoding, job.decimal))


def _new(arguments: dict[str, Any]) -> TTAPredictor:
    if "base" not in arguments:
        raise ValueError("Name the forecaster with --base, such as --base seasonal-naive.")
    return TTAPredictor(**arguments)


def _parts(id: Hashable) -> tuple[Hashable, ...]:
    return id if isinstance(id, tuple) else (id,)


def _with_known_ids(df: pd.DataFrame | None, predictor: TTAPredictor, columns: Columns) -> Any:
    """A CSV's ids are text, and must find the series that the state knows by a number."""
    if df is None:
        return None
    for place, name in enumerate(columns.ids_in(df)):
        known = {str(part): part for id in predictor.ids for part in _parts(id)[place : place + 1]}
        df[name] = df[name].map({id: known.get(str(id), id) for id in df[name].unique()})
    return df
