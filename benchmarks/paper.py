"""The DBCM paper's tables under the causal protocol, at context 96. Published figures are in brackets."""

import argparse
from dataclasses import replace
from itertools import product

import numpy as np

from tta_plugin import DBCM, TTAPredictor, backtest
from tta_plugin.diagnostics.shifts import add_shifts
from tta_plugin.diagnostics.wording import percent_gain

from . import bases, data
from .cache import cell
from .common import PUBLISHED, Rows, run, show, table_parser
from .literal import algorithm_1
from .published import published_gain, published_mse

RIVALS = ("tafas", "petsa", "dynatta", "cosa", "core", "dbcm", "blend")
SMALL_SETS = ("ETTh1", "ETTh2", "Exchange")
ABLATIONS = [
    {},
    *({"sides": sides} for sides in ("output", "input")),
    *({"components": ("shared", "low-rank", "mixer")[:count]} for count in (1, 2, 3)),
    *({"rank": rank} for rank in (2, 64, "full")),
    *({"mixer": mixer} for mixer in ("mlp", "attention", "uniform")),
    *({"gate": gate} for gate in ("tanh", "relu", "silu")),
    *({"bias": bias} for bias in ("time-channel", "time", "scalar", "none")),
]


def measure(base: str, dataset: str, horizon: int, step: int, adapter: str, intensity: float = 0) -> dict:
    """The blend with its defaults, and any other adapter as published."""
    panel = data.solar(every=1) if dataset == "Solar" else data.standard(dataset)
    model = bases.load(base, panel, 96, horizon)
    if intensity:
        before, test = np.split(panel.values, [panel.test_start], 1)
        panel = replace(panel, values=np.hstack([before, add_shifts(test, intensity)]))
    options = {} if adapter == "blend" else PUBLISHED
    return run(panel, model, adapter, horizon, step, multivariate=True, context_length=96, **options)


def row(
    base: str, dataset: str, horizon: int, step: int, adapters: tuple[str, ...], intensity: float = 0
) -> dict:
    """The frozen MSE, and each adapter's gain in %."""
    found = {name: cell(measure, base, dataset, horizon, step, name, intensity) for name in adapters}

    def beside(ours: str, theirs: float | None, digits: int) -> str:
        return ours if theirs is None or intensity else f"{ours} ({theirs:.{digits}f})"

    frozen = beside(
        f"{found[adapters[0]]['base mse']:.4f}", published_mse(base, dataset, horizon, "frozen"), 4
    )
    return {"Frozen": frozen} | {
        name: beside(f"{errors['mse gain']:.1f}", published_gain(base, dataset, horizon, name), 1)
        for name, errors in found.items()
    }


def grid(args: argparse.Namespace) -> Rows:
    """Every adapter on one linear base: six sets, four horizons."""
    for dataset, horizon in product(args.data or data.STANDARD, args.horizon):
        yield f"{dataset}, {horizon}", row(args.base or "ols", dataset, horizon, args.step, RIVALS)


def networks(args: argparse.Namespace) -> Rows:
    """DBCM and the blend on the other four backbones, at H=96."""
    for base, dataset in product(("PatchTST", "iTransformer", "FreTS", "MICN"), args.data or SMALL_SETS):
        yield f"{base}, {dataset}", row(base, dataset, 96, args.step, ("dbcm", "blend"))


def foundation(args: argparse.Namespace) -> Rows:
    """DBCM and the blend on the foundation models, at H=96."""
    for base, dataset in product(
        [args.base] if args.base else [*bases.PRETRAINED, "timesfm-2.5"], args.data or ["ETTh1"]
    ):
        yield f"{base}, {dataset}", row(base, dataset, 96, args.step, ("dbcm", "blend"))


def solar(args: argparse.Namespace) -> Rows:
    """Every adapter on OLS and the 137 solar plants, at H=96."""
    yield "Solar", row("ols", "Solar", 96, args.step, RIVALS)


def shifts(args: argparse.Namespace) -> Rows:
    """Every adapter on OLS at H=96, with synthetic shifts added to the test period."""
    for dataset, intensity in product(args.data or ("ETTh1", "Exchange"), (1, 4)):
        yield f"{dataset}, intensity {intensity}", row("ols", dataset, 96, args.step, RIVALS, intensity)


def ablated(index: int, step: int) -> dict:
    panel = data.standard("ETTh1")
    return run(
        panel,
        bases.load("ols", panel, 96, 96),
        DBCM(**ABLATIONS[index]),
        96,
        step,
        multivariate=True,
        **PUBLISHED,
    )


def ablations(args: argparse.Namespace) -> Rows:
    """DBCM's options on OLS and ETTh1, at H=96."""
    for index, options in enumerate(ABLATIONS):
        found = cell(ablated, index, args.step)
        label = ", ".join(f"`{name}={value!r}`" for name, value in options.items()) or "Default"
        yield (
            label,
            {
                "MSE": f"{found['adapted mse']:.4f}",
                "Gain": percent_gain(found["adapted mse"], found["base mse"]),
            },
        )


def channel_space(dataset: str, adapter: str) -> dict:
    panel = data.standard(dataset)
    predictor = TTAPredictor(bases.load("ols", panel, 96, 96), adapter, **PUBLISHED)
    start = panel.start + panel.test_start
    table = (
        backtest(predictor, panel.entries(True), start=start, step=1, keep_forecasts=True).channels().table
    )
    found = table.loc["residuals"]
    return {
        "EVR@30%": 100 * found["EVR@30%"],
        "Rank@90": found["Rank@90"],
        adapter: table["alignment"]["corrections"],
    }


def channels(args: argparse.Namespace) -> Rows:
    """The channel space of OLS's residuals at H=96, and each adapter's alignment with it."""
    for dataset in args.data or SMALL_SETS:
        found = {
            key: value
            for name in ("tafas", "petsa", "dbcm")
            for key, value in cell(channel_space, dataset, name).items()
        }
        yield dataset, {key: f"{value:.3g}" for key, value in found.items()}


def literal(args: argparse.Namespace) -> Rows:
    """The paper's Algorithm 1 on OLS at H=96 and every step, with its revised scoring and without."""
    for dataset in args.data or SMALL_SETS:
        panel = data.standard(dataset)
        found = algorithm_1(bases.load("ols", panel, 96, 96), panel.values, panel.test_start, 96, 96)
        found |= {"ours": cell(measure, "ols", dataset, 96, 1, "dbcm")["adapted mse"]}
        found |= {"published": published_mse("ols", dataset, 96, "dbcm") or np.nan}
        yield dataset, {name.capitalize(): f"{mse:.4f}" for name, mse in found.items()}


if __name__ == "__main__":
    parser = table_parser(__doc__, grid, networks, foundation, solar, shifts, ablations, channels, literal)
    parser.add_argument("--base", choices=["ols", *bases.NETWORKS, *bases.PRETRAINED, "timesfm-2.5"])
    parser.add_argument("--data", nargs="+", choices=list(data.STANDARD))
    parser.add_argument("--horizon", nargs="+", type=int, default=[96, 192, 336, 720])
    parser.add_argument("--step", type=int, default=7, help="steps between forecasts; the paper's is 1")
    args = parser.parse_args()
    show(args.table(args))
