"""DBCM on the paper's set-up: context 96, a forecast at every step of the test split, scored as issued."""

import argparse
import math
from collections.abc import Iterator
from itertools import product

from . import bases, data
from .cache import cell
from .common import PUBLISHED, run, show
from .published import published_gain

SETTINGS = {"published": PUBLISHED, "defaults": {}}


def dbcm(base: str, dataset: str, horizon: int, step: int, settings: str) -> dict:
    panel = data.standard(dataset)
    model = bases.load(base, panel, 96, horizon)
    return run(
        panel, model, "dbcm", horizon, step, multivariate=True, context_length=96, **SETTINGS[settings]
    )


def rows(args: argparse.Namespace) -> Iterator[tuple[str, dict]]:
    for dataset, horizon in product(args.data, args.horizon):
        found = {each: cell(dbcm, args.base, dataset, horizon, args.step, each) for each in args.settings}
        row = {"Frozen MSE": f"{found[args.settings[0]]['base mse']:.4f}"}
        row |= {f"Gain, {each}": errors["mse gain"] for each, errors in found.items()}
        row["Gain in the paper"] = published_gain(args.base, dataset, horizon, "dbcm") or math.nan
        yield (
            f"{dataset}, {horizon}",
            row | {f"Seconds, {each}": errors["seconds"] for each, errors in found.items()},
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", choices=["ols", *bases.PRETRAINED], default="ols")
    parser.add_argument("--data", nargs="+", choices=list(data.STANDARD), default=["ETTh1"])
    parser.add_argument("--horizon", nargs="+", type=int, default=[96])
    parser.add_argument("--step", type=int, default=1)
    parser.add_argument("--settings", nargs="+", choices=list(SETTINGS), default=list(SETTINGS))
    show(rows(parser.parse_args()), mean=True)
