"""The benchmark data sets, read from the folder that TTA_PLUGIN_DATA names."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

STANDARD = {  # file, frequency, training share
    "ETTh1": ("ETTh1.csv", "h", 0.6),
    "ETTh2": ("ETTh2.csv", "h", 0.6),
    "ETTm1": ("ETTm1.parquet", "15min", 0.6),
    "ETTm2": ("ETTm2.parquet", "15min", 0.6),
    "Exchange": ("exchange_rate.parquet", "D", 0.7),
    "Weather": ("weather.parquet", "10min", 0.7),
}


def path(name: str) -> Path:
    if "TTA_PLUGIN_DATA" not in os.environ:
        raise SystemExit("Set TTA_PLUGIN_DATA to the folder with the data; see docs/benchmarks.md.")
    return Path(os.environ["TTA_PLUGIN_DATA"]) / name


def read(name: str) -> pd.DataFrame:
    file = path(name)
    return pd.read_csv(file, parse_dates=["date"]) if file.suffix == ".csv" else pd.read_parquet(file)


@dataclass(frozen=True)
class Panel:
    """Series on one clock. Forecasts are scored from ``test_start`` to the end."""

    values: np.ndarray
    """``(series, time)``"""
    start: pd.Period
    train_end: int
    test_start: int

    def entries(self, multivariate: bool = False) -> list[dict]:
        targets = [self.values] if multivariate else self.values
        return [
            {"item_id": index, "start": self.start, "target": target} for index, target in enumerate(targets)
        ]


def standard(name: str, validation: bool = False) -> Panel:
    """One of the DBCM paper's six sets, with its split, standardised by the training rows."""
    file, freq, share = STANDARD[name]
    table = read(file)
    values = table.drop(columns="date").to_numpy(float).T
    train_end, test_start = int(share * len(table)), len(table) - int(0.2 * len(table))
    values = (values - values[:, :train_end].mean(1, keepdims=True)) / values[:, :train_end].std(
        1, keepdims=True
    )
    start = pd.Period(table["date"].iloc[0], freq)
    if validation:
        return Panel(values[:, :test_start], start, train_end, train_end)
    return Panel(values, start, train_end, test_start)


def _panel(wide: pd.DataFrame, freq: str, scored: int, rescale: bool = True) -> Panel:
    """The last ``scored`` rows are the test. Each series is divided by its deviation before them."""
    values = wide.to_numpy(float).T
    if rescale:
        values = values / np.nanstd(values[:, :-scored], axis=1, keepdims=True)
    return Panel(values, pd.Period(wide.index[0], freq), len(wide) - scored, len(wide) - scored)


def _side_by_side(long: pd.DataFrame, column: str = "y") -> pd.DataFrame:
    """Series from different dates, each moved by whole weeks so that all end in the same week."""
    last = long.groupby("unique_id")["ds"].transform("max")
    weeks = (long["ds"].max() - last) // pd.Timedelta(weeks=1)
    moved = long.assign(ds=long["ds"] + weeks * pd.Timedelta(weeks=1))
    return moved.pivot(index="ds", columns="unique_id", values=column).dropna()


def auckland(end: str) -> Panel:
    """The 120 days before ``end``, at the first eight sensors that run from 2019 with no long outage."""
    wide = read("auckland_pedestrians.parquet").set_index("date")
    wide = wide.drop(columns="107 Quay Street").loc[:, lambda table: table.iloc[0].notna()]
    return _panel(wide.loc[wide.index < end].iloc[:, :8], "h", 120 * 24)


def epf() -> Panel:
    """The last year of five day-ahead electricity prices."""
    return _panel(_side_by_side(read("epf.parquet")), "h", 364 * 24)


def power() -> Panel:
    """The load, generation and wind series that come with the prices: 120 days of their fourth year."""
    long = read("epf.parquet")
    wide = pd.concat([_side_by_side(long, column) for column in ("exog1", "exog2")], axis=1)
    return _panel(wide.iloc[: 4 * 364 * 24], "h", 120 * 24)


def m4_hourly(validation: bool) -> Panel:
    """The last 192 hours that all series have, of every fourth series. Validation takes other series."""
    wide = read("m4_hourly.parquet").pivot(index="ds", columns="unique_id", values="y")
    return _panel(wide.iloc[:748, 2 * validation :: 4], "h", 192)


def bitbrains(validation: bool) -> Panel:
    """CPU use in %, averaged to five minutes, over the last week: the first 100 machines, or the next 60."""
    long = read("bitbrains_rnd_cpu.parquet")
    ids = long["unique_id"].unique()
    long = long[long["unique_id"].isin(ids[100:160] if validation else ids[:100])]
    wide = long.pivot_table("y", long["ds"].dt.floor("5min"), "unique_id", observed=True).asfreq("5min")
    return _panel(wide, "5min", 7 * 288, rescale=False)


def solar(every: int = 6) -> Panel:
    """The last fifth of every sixth plant, by default."""
    wide = read("solar_137_tail.parquet").set_index("date").iloc[:, ::every]
    return _panel(wide, "10min", len(wide) // 5)


@dataclass(frozen=True)
class Case:
    """A panel as the foundation models are run on it. Steps are prime, so that cutoffs cover the day."""

    load: Callable[[], Panel]
    horizon: int
    step: int


def cases(validation: bool) -> dict[str, Case]:
    """The test cases, or those that settings are chosen on. ETTm2, EPF and Solar have no part in tuning."""
    steps = {"ETTh1": 7, "ETTh2": 7, "ETTm1": 29, "ETTm2": 29, "Exchange": 3, "Weather": 29}
    found = {name: Case(partial(standard, name, validation), 64, step) for name, step in steps.items()}
    found["M4 hourly"] = Case(partial(m4_hourly, validation), 48, 7)
    found["Bitbrains"] = Case(partial(bitbrains, validation), 64, 37)
    found["Auckland"] = Case(partial(auckland, "2023-11-01" if validation else "2025-11-01"), 24, 7)
    found["Auckland lockdown"] = Case(partial(auckland, "2021-12-01" if validation else "2020-07-01"), 24, 7)
    if validation:
        del found["ETTm2"]
        return found | {"Power": Case(power, 24, 7)}
    return found | {"EPF": Case(epf, 24, 11), "Solar": Case(solar, 64, 13)}
