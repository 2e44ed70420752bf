"""The bases that the benchmarks use, by name."""

from functools import cache
from typing import Any

import torch
from chronos import BaseChronosPipeline

from tta_plugin.backbones import as_backbone

from .cache import Cached
from .data import Panel
from .networks import NETWORKS, trained
from .ols import OLS

PRETRAINED = ("chronos-bolt-tiny", "chronos-bolt-small", "chronos-2")


@cache
def pipeline(name: str) -> Any:
    """The pipeline, on the GPU if there is one."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return BaseChronosPipeline.from_pretrained(f"amazon/{name}", device_map=device)


@cache
def pretrained(name: str, bfloat16: bool = False) -> Cached:
    return Cached(as_backbone(pipeline(name)), name, bfloat16)


def load(name: str, panel: Panel, context_length: int, horizon: int) -> Any:
    if name == "ols":
        return OLS(panel.values[:, : panel.train_end], context_length, horizon)
    if name == "timesfm-2.5":
        return "google/timesfm-2.5-200m-pytorch"
    return trained(name, panel, context_length, horizon) if name in NETWORKS else pretrained(name)
