"""DBCM on the paper's set-up: context 96, a forecast at every step of the test split, scored as issued."""

import argparse
from collections.abc import Iterator
from itertools import product

from . import bases, data
from .cache import cell
from .common import PUBLISHED, run, show

SETTINGS = {"published": PUBLISHED, "defaults": {}}


def dbcm(base: str, dataset: str, horizon: int, step: int, settings: str) -> dict:
    panel = data.standard(dataset)
    model = bases.load(base, panel, 96, horizon)
    return run(
        panel, model, "dbcm", horizon, step, multivariate=True, context_length=96, **SETTINGS[settings]
    )


def rows(args: argparse.Namespace) -> Iterator[tuple[str, dict]]:
    for dataset, horizon, settings in product(args.data, args.horizon, args.settings):
        found = cell(dbcm, args.base, dataset, horizon, args.step, settings)
        errors = {"Frozen MSE": f"{found['base mse']:.4f}", "DBCM MSE": f"{found['adapted mse']:.4f}"}
        yield (
            f"{dataset}, H={horizon}, {settings}",
            errors | {"Gain %": found["mse gain"], "Seconds": found["seconds"]},
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", choices=["ols", *bases.PRETRAINED], default="ols")
    parser.add_argument("--data", nargs="+", choices=list(data.STANDARD), default=["ETTh1"])
    parser.add_argument("--horizon", nargs="+", type=int, default=[96])
    parser.add_argument("--step", type=int, default=1)
    parser.add_argument("--settings", nargs="+", choices=list(SETTINGS), default=list(SETTINGS))
    show(rows(parser.parse_args()))
