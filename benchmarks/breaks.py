"""Real series with breaks injected at random: how far the forecast falls behind, and how it recovers."""

import argparse
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from . import tasks
from .cache import cell
from .common import Rows, show, table_parser

TASKS = ("gefcom14_wind_1H", "bike_share_1H", "epf_1H", "etth1_1H", "auckland_1H", "vic_elec_1H")
HORIZON = 24
BEFORE = 40
AFTER = 90
"""How many horizons are forecast before the break and after it."""
STRETCH = 5
CONTEXT = 512

Break = Callable[[np.ndarray, float, np.random.Generator], np.ndarray]
"""The values from the break on, the earlier deviation and a generator, to the values as broken."""


def sentinels(values: np.ndarray, deviation: float, random: np.random.Generator) -> np.ndarray:
    return np.where(np.arange(len(values)) < random.integers(6, 120), -999 * deviation, values)


def stuck(values: np.ndarray, deviation: float, random: np.random.Generator) -> np.ndarray:
    return np.where(np.arange(len(values)) < random.integers(48, 240), values[0], values)


BREAKS: dict[str, Break] = {
    "Level, 3 to 10 deviations": lambda y, deviation, random: y + deviation * random.uniform(3, 10),
    "Level, 30 to 300 deviations": lambda y, deviation, random: y - deviation * random.uniform(30, 300),
    "Unit, 10 to 1,000 times smaller": lambda y, deviation, random: y / 10 ** random.uniform(1, 3),
    "Unit, 10 to 1,000 times larger": lambda y, deviation, random: y * 10 ** random.uniform(1, 3),
    "Pattern, 4 to 12 hours later": lambda y, deviation, random: np.roll(y, random.integers(4, 13)),
    "Sentinels, for 6 to 120 hours": sentinels,
    "Stuck, for 2 to 10 days": stuck,
    "Dead": lambda y, deviation, random: 0 * y,
}


def squared_errors(task: tasks.Task, base: str) -> pd.DataFrame:
    """The MSE of the base and the adapted forecast, by series and window."""
    table = task.backtest(base, context_length=CONTEXT)
    window = (table["cutoff"] - table["cutoff"].min()) // pd.Timedelta(hours=HORIZON) - BEFORE
    return table[["base", "mean"]].sub(table["y"], axis=0).pow(2).groupby([table["unique_id"], window]).mean()


def gain(errors: pd.DataFrame) -> float:
    return 100 * float(1 - errors["mean"].sum() / errors["base"].sum())


def on_break(kind: str, base: str, seed: int) -> dict:
    """One of a task's first three series breaks, at a random time in its last year."""
    random = np.random.default_rng([seed, list(BREAKS).index(kind)])
    task = tasks.load(TASKS[seed % len(TASKS)])
    df = task.df[task.df["unique_id"].isin(task.df["unique_id"].unique()[:3])]
    back = df.groupby("unique_id").cumcount(ascending=False) - HORIZON * np.random.default_rng(seed).integers(
        200
    )
    df = df[back.between(0, HORIZON * (BEFORE + AFTER + 100))]
    task = replace(task, df=df, horizon=HORIZON, step=HORIZON, windows=BEFORE + AFTER)
    id = random.choice(df["unique_id"].unique())
    rows = (df["unique_id"] == id) & (back[df.index] < HORIZON * AFTER - random.integers(HORIZON))
    values = df["y"].astype(float)
    deviation = values[(df["unique_id"] == id) & ~rows].std()
    values[rows] = BREAKS[kind](values[rows].ffill().bfill().to_numpy(), deviation, random)
    clean = squared_errors(task, base)
    broken = squared_errors(replace(task, df=df.assign(y=values)), base)

    # The base has recovered once it has seen a whole day of what lasts.
    changed = np.flatnonzero((values != df["y"])[rows] & df["y"][rows].notna())
    recovered = 2 + (changed[-1] // HORIZON + 1 if BREAKS[kind] in (sentinels, stuck) else 0)
    stretches = broken.loc[id].loc[recovered + 2 :].rolling(STRETCH).sum().dropna()
    exact = 1e-12 * deviation**2
    others = [
        errors.drop(index=id).query("cutoff >= 0")["mean"].groupby("unique_id").sum()
        for errors in (broken, clean)
    ]
    return {
        "worst": float(np.sqrt((stretches["mean"] + exact) / (stretches["base"] + exact)).max()),
        "mean": float(np.sqrt((stretches["mean"].sum() + exact) / (stretches["base"].sum() + exact))),
        "unbroken worst": float(
            np.sqrt(clean.loc[id].loc[4:].rolling(STRETCH).sum().eval("mean / base")).max()
        ),
        "late gain": gain(broken.loc[id].loc[60:]) if kind != "Dead" else np.nan,
        "unbroken gain": gain(clean.loc[id].loc[60:]),
        "others": 100 * float((others[0] / others[1]).mean() - 1),
    }


def kinds(args: argparse.Namespace) -> Rows:
    """By kind of break: RMSE over the base's, MSE gains from 60 horizons on, and the other series' loss."""
    for kind in BREAKS:
        found = pd.DataFrame(
            [cell(on_break, kind, args.base, seed) for seed in range(args.seed, args.seed + args.runs)]
        )
        row = {"Mean RMSE": found["mean"].mean(), "Worst stretch": found["worst"].max()}
        row["Worst stretch, unbroken"] = found["unbroken worst"].max()
        row = {name: f"{value:.2f}" for name, value in row.items()}
        row |= {"Late gain": found["late gain"].mean(), "Late gain, unbroken": found["unbroken gain"].mean()}
        yield (
            kind,
            row | {"Others' loss": found["others"].mean(), "Others' worst loss": found["others"].max()},
        )


if __name__ == "__main__":
    parser = table_parser(__doc__, kinds)
    parser.add_argument("--base", default="chronos-bolt-tiny")
    parser.add_argument("--seed", type=int, default=1000, help="the first; settings were chosen on 0 to 99")
    parser.add_argument("--runs", type=int, default=12, help="per kind")
    args = parser.parse_args()
    show(args.table(args))
