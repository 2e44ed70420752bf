"""RACE on a domain's panel: four fifths of the patients or machines are the library, the rest are queried."""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from tta_plugin import RACE, TTAPredictor
from tta_plugin.arrays import DECILES
from tta_plugin.diagnostics.wording import percent_gain

from . import bases, data
from .cache import cell
from .common import PUBLISHED, show

HORIZON = 64


@dataclass(frozen=True)
class Domain:
    library: list[dict]
    queried: list[dict]
    context_length: int
    step: int


def domain(name: str, validation: bool) -> Domain:
    """Every fifth patient or machine is queried. Validation queries others, and leaves those out."""
    file, freq, context_length, step = {
        "glucose": ("cgm_shanghai_t2dm.parquet", "15min", 256, 8),
        "bitbrains": ("bitbrains_rnd_cpu.parquet", "5min", 512, 64),
    }[name]
    long = data.read(file)
    owners = long["unique_id"].str.split("_").str[0] if name == "glucose" else long["unique_id"]
    long = long.assign(owner=pd.factorize(owners)[0]).query("owner < 100")
    parts: tuple[list[dict], list[dict]] = [], []
    for id, rows in long.groupby("unique_id", sort=False):
        fold = int(rows["owner"].iloc[0]) % 5
        values = (
            rows.set_index("ds")["y"].resample(freq, origin="start" if name == "glucose" else "epoch").mean()
        )
        if fold or not validation:
            entry = {"item_id": id, "start": pd.Period(values.index[0], freq), "target": values.to_numpy()}
            parts[fold == validation].append(entry)
    return Domain(*parts, context_length, step)


def run(base: str, found: Domain, adapter: Any, **options: Any) -> tuple[TTAPredictor, pd.DataFrame]:
    """The predictor, and each queried window's errors."""
    predictor = TTAPredictor(
        bases.pretrained(base),
        adapter,
        prediction_length=HORIZON,
        context_length=found.context_length,
        **options,
    ).fit(found.library, found.step)
    windows = [
        (entry, end)
        for entry in found.queried
        for end in range(len(entry["target"]) - HORIZON, found.context_length - 1, -found.step)
    ]
    actual = np.array([entry["target"][end : end + HORIZON] for entry, end in windows])
    forecasts = predictor.predict([entry | {"target": entry["target"][:end]} for entry, end in windows])
    misses = actual[:, None] - np.array([forecast.forecast_array for forecast in forecasts])
    pinball = np.maximum(
        misses[:, 1:].T * np.array(DECILES)[:, None], misses[:, 1:].T * (np.array(DECILES)[:, None] - 1)
    )
    errors = {"mse": misses[:, 0] ** 2, "mae": np.abs(misses[:, 5]), "pinball": pinball.mean(1).T}
    return predictor, pd.DataFrame(
        {name: pd.DataFrame(error).mean(axis=1) for name, error in errors.items()}
    ).dropna()


VARIANTS: dict[str, tuple[Any, dict]] = {
    "RACE": ("race", PUBLISHED),
    "RACE-TF": ("race-tf", PUBLISHED),
    "RACE, all defaults": ("race", {}),
    "RACE, defaults without the guard": ("race", {"guard": False}),
    "RACE-TF, no time rule across series": (RACE(gate=False, time_rule="own series"), PUBLISHED),
    "Control: residual mean": (RACE(gate=False, screen=None), PUBLISHED),
    "Control: global bias": (RACE(gate=False, neighbours=None), PUBLISHED),
    "Control: history-only key": (RACE(gate=False, forecast_in_key=False), PUBLISHED),
    "RAF": ("raf", PUBLISHED),
    "Blend": ("blend", {}),
}


def measure(base: str, name: str, variant: str, validation: bool) -> dict:
    """A variant, or the name of another base whose gate is to be used."""
    found = domain(name, validation)
    if variant in VARIANTS:
        adapter, options = VARIANTS[variant]
    else:
        adapter, options = RACE(gate=run(variant, found, "race", **PUBLISHED)[0].gate), PUBLISHED
    frozen, adapted = run(base, found, "none")[1], run(base, found, adapter, **options)[1]
    changed = ~np.isclose(adapted["mse"], frozen["mse"], rtol=1e-9, atol=0)
    quintile = pd.qcut(frozen["mse"].rank(method="first"), 5, labels=False)
    by_quintile = percent_gain(*(errors["mse"].groupby(quintile).mean() for errors in (adapted, frozen)))
    return {
        "MSE": percent_gain(adapted["mse"].mean(), frozen["mse"].mean()),
        "MAE": percent_gain(adapted["mae"].mean(), frozen["mae"].mean()),
        "Pinball": percent_gain(adapted["pinball"].mean(), frozen["pinball"].mean()),
        "Accepted": 100 * changed.mean(),
        "Of those, helped": 100 * (adapted["mse"] < frozen["mse"])[changed].mean(),
        "MSE by quintile of the base's": " / ".join(f"{value:.0f}" for value in by_quintile),
    }


def rows(args: argparse.Namespace) -> Iterator[tuple[str, dict]]:
    for variant in args.variants:
        label = variant if variant in VARIANTS else f"RACE, gate from {variant}"
        yield label, cell(measure, args.base, args.data, variant, args.validation)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=["glucose", "bitbrains"])
    parser.add_argument("--base", choices=bases.PRETRAINED, default="chronos-bolt-tiny")
    parser.add_argument(
        "--variants", nargs="+", choices=[*VARIANTS, *bases.PRETRAINED], default=list(VARIANTS)
    )
    parser.add_argument("--validation", action="store_true", help="query other series, to choose settings on")
    show(rows(parser.parse_args()))
