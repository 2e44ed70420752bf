"""The command line's arguments and errors. The commands load torch, so they are imported after parsing."""

import argparse
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

FILE_HELP = (
    "a CSV or parquet file: long, with unique_id, ds, y or item_id, timestamp, target; "
    "or wide, with a time column and one column per series"
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See --help.\n")


def _parser() -> tuple[argparse.ArgumentParser, set[str]]:
    """The parser, and the flags that it knows."""
    common = _Parser(add_help=False)
    common.add_argument("file", type=Path, metavar="FILE", help=FILE_HELP)
    add = common.add_argument_group("the forecaster").add_argument
    add(
        "--base",
        action="append",
        metavar="NAME",
        help="a hub id such as amazon/chronos-bolt-tiny, a folder, or seasonal-naive; repeat it for several",
    )
    add("--horizon", type=int, dest="prediction_length", metavar="H", help="steps to forecast")
    add(
        "--adapter",
        metavar="NAME",
        help="blend (the default), network, dbcm, race, race-tf, core, cosa, tafas, petsa, dynatta, raf "
        "or none",
    )
    add("--context-length", type=int, metavar="N", help="steps that the base is shown")
    add(
        "--model",
        action="append",
        metavar="NAME",
        help="a model in a NeuralForecast folder; repeat it for several",
    )
    add = common.add_argument_group("the data").add_argument
    add("--freq", help="such as h, 15min, D, B or MS; times that jitter then go to the nearest step")
    add("--id-column", metavar="NAME", help="of a long file, if not unique_id or item_id")
    add("--timestamp-column", "--time-column", metavar="NAME", help="if it cannot be found")
    add(
        "--target-column",
        metavar="NAME",
        help="if not y or target; in a wide file, the only series to forecast",
    )
    add(
        "--future",
        type=Path,
        metavar="FILE",
        help="the covariates of the steps ahead; a backtest takes their names from it",
    )
    add("--future-covariates", nargs="+", metavar="NAME", help="the columns that are known ahead")
    add("--holidays", metavar="REGION", help="a country or subdivision, such as DE or AU-VIC")
    add("--duplicates", choices=["error", "last", "mean"], help="for different values at one time")
    add(
        "--max-gap",
        type=int,
        metavar="N",
        help="the most steps between rows of a series; by default five years",
    )
    add(
        "--date-format",
        metavar="FORM",
        help="for ambiguous dates, such as %%d/%%m/%%Y; or excel, unix, unix-ms or steps",
    )
    add("--decimal", choices=[".", ","], metavar="MARK", help="a point or a comma, for ambiguous numbers")
    add("--timezone", metavar="ZONE", help="of the file's times, such as Europe/Berlin")
    add("--encoding", default="utf-8-sig", metavar="NAME", help="of a CSV file, if not UTF-8")

    parser = _Parser(prog="tta-plugin", description="Makes a frozen forecaster better while it runs.")
    commands = parser.add_subparsers(dest="command", required=True)
    about = "Forecast the end of a file from rolling cutoffs, and compare frozen and adapted errors."
    backtest = commands.add_parser("backtest", parents=[common], help=about, description=about)
    add = backtest.add_argument_group("the backtest").add_argument
    add("--n-windows", "--windows", type=int, metavar="N", help="per series; by default the last fifth")
    add("--start", metavar="TIME", help="the first time to forecast, such as 2024-06-01")
    add("--step", type=int, metavar="N", help="between cutoffs; by default the horizon")
    add(
        "--compare",
        nargs="+",
        default=(),
        metavar="NAME",
        help="further adapters to run on the same forecasts",
    )
    add("--report", type=Path, metavar="FILE", help="write an HTML report")
    add("-o", "--output", type=Path, metavar="FILE", help="write every forecast, as CSV or parquet")
    about = "Load the state, learn from the file's new rows, forecast and save: one tick, under one lock."
    forecast = commands.add_parser("forecast", parents=[common], help=about, description=about)
    add = forecast.add_argument_group("the tick").add_argument
    add(
        "--state",
        type=Path,
        required=True,
        metavar="DIR",
        help="made on the first tick; it remembers the arguments",
    )
    add(
        "--on-base-change",
        choices=["error", "keep_history"],
        default="error",
        help="after retraining the base",
    )
    add("-o", "--output", type=Path, metavar="FILE", help="CSV or parquet; by default CSV on standard output")
    return parser, {*backtest._option_string_actions, *forecast._option_string_actions}


def main(argv: Sequence[str] | None = None) -> int:
    parser, flags = _parser()
    args = parser.parse_args(argv)

    def one_line(message: object) -> str:
        """With the arguments of the Python interface spelled as flags."""

        def as_flag(match: re.Match[str]) -> str:
            flag = "--" + match[1].replace("_", "-")
            return f"{flag} {match[2] or ''}".strip() if flag in flags else match[0]

        text = re.sub(r"\b([a-z_]+)=(?:\.\.\.|'([^']*)')", as_flag, " ".join(str(message).split()))
        return text.replace("prediction_length", "--horizon").replace("future_df", "--future")

    from . import commands

    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(
            f"warning: {one_line(message)}", file=sys.stderr
        )
        try:
            getattr(commands, args.command)(args)
        except Exception as error:
            kind = (
                "" if isinstance(error, ValueError | OSError | ImportError) else f"{type(error).__name__}: "
            )
            print(f"tta-plugin: {kind}{one_line(error)}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            return 130
    return 0
