"""The options that several commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer


def option(metavar: str | None, help: str, *flags: str) -> Any:
    """One whose ``metavar`` ends in dots takes all the values up to the next flag."""
    return typer.Option(*flags, metavar=metavar, help=help, show_default=False)


Base = Annotated[
    list[str] | None,
    option(
        "NAME", "A hub id such as amazon/chronos-bolt-tiny, a folder, or seasonal-naive. Repeat for several."
    ),
]
Metric = Annotated[str, option("NAME", "Of the gains: mse (the default), mae, mase, wql, wape, sql or bias.")]
State = Annotated[Path, typer.Argument(metavar="STATE", help="The folder of a saved state.")]


@dataclass(frozen=True, kw_only=True)
class Arguments:
    """Those of ``TTAPredictor``, by its names. ``None`` leaves one at its default, or as it was saved."""

    base: Base = None
    prediction_length: Annotated[int | None, option("H", "The steps to forecast.", "--horizon")] = None
    lead_time: Annotated[int | None, option("N", "The steps to skip before those.")] = None
    adapter: Annotated[
        str | None,
        option(
            "NAME", "blend (the default), network, dbcm, race, core, cosa, tafas, petsa, raf, none and more."
        ),
    ] = None
    context_length: Annotated[int | None, option("N", "The steps that the base is shown.")] = None
    model: Annotated[
        list[str] | None, option("NAME", "One in a NeuralForecast folder. Repeat for several.")
    ] = None
    quantile_levels: Annotated[
        list[str] | None,
        option("LEVEL...", "Such as 0.05 0.5 0.95.", "--quantiles", "--quantile-levels"),
    ] = None
    bounds: Annotated[tuple[str, str] | None, option("LOW HIGH", "Of the forecasts. Either may be none.")] = (
        None
    )
    counts: Annotated[bool | None, option(None, "Whether quantiles are whole numbers.")] = None
    holidays: Annotated[
        list[str] | None, option("REGION", "Such as DE or AU-VIC; or dates, with commas between them.")
    ] = None
    hierarchy: Annotated[Path | None, option("FILE", "A table of two columns: id and parent.")] = None
    warmup: Annotated[int | None, option("N", "The past windows to replay for a new series.")] = None
    season_length: Annotated[int | None, option("N", "The steps in the main cycle.")] = None
    seed: Annotated[int | None, option("N", "For the adapters, the paths and a base that samples.")] = None
    autocast: Annotated[bool | None, option(None, "Run the base in bfloat16 where that is faster.")] = None
    freq: Annotated[
        str | None,
        option("FREQ", "Such as h, B, MS or 'D Sun-Thu'. Times that jitter go to the nearest step."),
    ] = None
    id_column: Annotated[
        list[str] | None, option("NAME", "If it is not unique_id or item_id. Repeat for several.")
    ] = None
    timestamp_column: Annotated[
        list[str] | None,
        option("NAME", "If it is not found. Repeat for its parts.", "--timestamp-column", "--time-column"),
    ] = None
    target_column: Annotated[
        list[str] | None,
        option("NAME", "If it is not y or target; or a wide file's series. Repeat for several."),
    ] = None
    future_covariates: Annotated[list[str] | None, option("NAME...", "Known ahead.")] = None
    past_covariates: Annotated[list[str] | None, option("NAME...", "Known up to the cutoff.")] = None
    static_covariates: Annotated[list[str] | None, option("NAME...", "Known by series.")] = None
    duplicates: Annotated[
        Literal["error", "last", "mean"] | None, option(None, "For different values at one time.")
    ] = None
    absent: Annotated[
        Literal["auto", "missing", "zero"] | None, option(None, "What a step with no row is.")
    ] = None
    max_gap: Annotated[int | None, option("N", "The most steps between two rows of a series.")] = None
    date_format: Annotated[
        str | None, option("FORM", "For ambiguous times: such as %d/%m/%Y, or excel, unix, unix-ms or steps.")
    ] = None
    timezone: Annotated[str | None, option("ZONE", "Of the times, such as Europe/Berlin.")] = None


@dataclass(frozen=True, kw_only=True)
class Job(Arguments):
    """What ``backtest`` and ``forecast`` share."""

    file: Annotated[
        Path,
        typer.Argument(metavar="FILE", help="CSV or parquet: long, or wide with a column for each series."),
    ]
    future: Annotated[
        Path | None,
        option("FILE", "The covariates of the steps ahead. A backtest takes their names from it."),
    ] = None
    decimal: Annotated[Literal[".", ","] | None, option(None, "For ambiguous numbers.")] = None
    encoding: Annotated[str, option("NAME", "Of a CSV file that is not UTF-8.")] = "utf-8-sig"
    output: Annotated[Path | None, option("FILE", "For the forecasts: CSV or parquet.", "-o", "--output")] = (
        None
    )
