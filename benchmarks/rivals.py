"""The published adapters under the causal protocol: OLS at context 96 and H=96."""

import time
from contextlib import nullcontext
from unittest.mock import patch

import torch

from tta_plugin import COSA, CoRe
from tta_plugin.adapters import PRESETS
from tta_plugin.adapters.retrieval.library import blocks, nearest
from tta_plugin.stream.scaling import Scales

from . import bases, data
from .cache import cell
from .common import PUBLISHED, Rows, run, show, table_parser

AGGRESSIVE = {"batch_size": 25, "steps": 20, "learning_rate": 5e-3}
ADAPTERS = {
    "cosa, aggressive": COSA(context=5, **AGGRESSIVE),
    "core, aggressive": CoRe(inner=COSA(context=5), **AGGRESSIVE),
}
REFERENCE = {
    "tafas": (0.4425, 0.2289, 0.0799),
    "cosa": (0.4434, 0.2294, 0.0806),
    "core": (0.4402, 0.2294, 0.0796),
    "cosa, aggressive": (0.4953, 0.3223, 0.0994),
    "core, aggressive": (0.5140, 0.3233, 0.1016),
}


def _keep_the_training_scale(scales: Scales, slot: torch.Tensor, known: torch.Tensor) -> torch.Tensor:
    scales["loc"][:] = 0
    scales["scale"][:] = 1
    scales["observations"][:] = scales.history.length
    return slot[:0]  # none has had a break


def as_published(adapter: str, dataset: str, training_scale: bool) -> dict:
    panel = data.standard(dataset)
    with patch.object(Scales, "update", _keep_the_training_scale) if training_scale else nullcontext():
        base = bases.load("ols", panel, 96, 96)
        return run(panel, base, ADAPTERS.get(adapter, adapter), 96, 1, multivariate=True, **PUBLISHED)


def with_defaults(adapter: str, dataset: str) -> dict:
    panel = data.standard(dataset)
    base = bases.load("ols", panel, 2 * 96 + 96 if adapter == "raf" else 96, 96)
    return run(panel, base, adapter, 96, 7)


def causal() -> Rows:
    """MSE at every step, unguarded: ours / ours on the papers' scale / an independent implementation."""
    for adapter, figures in REFERENCE.items():
        yield (
            adapter,
            {
                dataset: " / ".join(
                    f"{mse:.4f}"
                    for mse in [
                        *(
                            cell(as_published, adapter, dataset, fixed)["adapted mse"]
                            for fixed in (False, True)
                        ),
                        figure,
                    ]
                )
                for dataset, figure in zip(("ETTh1", "ETTh2", "Exchange"), figures, strict=True)
            },
        )


def guarded() -> Rows:
    """MSE gain with all defaults, at every 7th step. RAF's base has a context of 288, to make room."""
    for adapter in PRESETS:
        if adapter not in ("none", "ridge", "blend"):
            yield adapter, {name: cell(with_defaults, adapter, name)["mse gain"] for name in data.STANDARD}


def retrieval() -> Rows:
    """Exact search for 60 neighbours of 1,000 queries among 1,000,000 records, half of them legal."""
    for width in (64, 320):
        generator = torch.Generator().manual_seed(0)
        queries, records = (torch.randn(count, width, generator=generator) for count in (1000, 1_000_000))
        ends, cutoffs = (
            torch.randperm(len(records), generator=generator),
            torch.randint(len(records), (1000,)),
        )
        began = time.perf_counter()
        for _, record in blocks(queries, records):
            queries @ records[record[0] : record[-1] + 1].T
        bare = time.perf_counter() - began
        nearest(queries, records, 60, lambda query, record: ends[record] <= cutoffs[query])  # noqa: B023
        search = time.perf_counter() - began - bare
        yield f"Keys of {width}", {"Product, s": bare, "Search, s": search, "Ratio": f"{search / bare:.2f}"}


if __name__ == "__main__":
    parser = table_parser(__doc__, causal, guarded, retrieval)
    show(parser.parse_args().table())
