"""Replicas of the base in Ray actors. The adapters, and the passes that they make, stay here."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import ray
import torch
from ray.util import ActorPool
from torch import Tensor

from ..backbones import Backbone, Contexts, Forecast, as_backbone
from ..backbones.gaps import last_columns
from ..backbones.protocol import copy_traits
from ..data.covariates import Covariates
from ..data.grid import Grid
from ..data.panel import SeriesKey
from .cluster import RETRIES, connect, require_resources

CPU = torch.device("cpu")


class OnRay(Backbone):
    """A base whose batches are served by replicas, on the connected cluster or a local one started now.

    Parameters
    ----------
    base, model
        As for ``TTAPredictor``. It is loaded here and copied to the workers.
    workers
        How many replicas. One that dies is restarted, and its batch is computed again.
    resources
        For each, such as ``num_cpus=4`` or ``num_gpus=1``. By default one CPU.
    """

    def __init__(self, base: Any, workers: int = 2, model: str | None = None, **resources: Any) -> None:
        self.local = as_backbone(base, model)
        copy_traits(self.local, self)
        connect()
        options = require_resources(workers, resources)
        actor = ray.remote(max_restarts=-1, max_task_retries=RETRIES, **options)(_Replica)
        self._shipped = ray.put(_on_cpu(self.local))  # held, so that a restarted worker finds it
        self.replicas = [actor.remote(self._shipped) for _ in range(workers)]

    def forecast(self, contexts: Contexts) -> Forecast:
        return self.local.forecast(contexts)

    def forecast_batches(self, batches: Sequence[Contexts]) -> list[Forecast]:
        whole = self.local.reads_history
        found = ActorPool(self.replicas).map(
            lambda replica, batch: replica.forecast.remote(_detached(batch, whole)), list(batches)
        )
        return list(found)

    def own_horizon(self, context_length: int, channels: int) -> int | None:
        return self.local.own_horizon(context_length, channels)

    def has_gradient(self, context_length: int, channels: int) -> bool:
        return self.local.has_gradient(context_length, channels)

    def fingerprint(self, context_length: int, channels: int) -> list[Any]:
        return self.local.fingerprint(context_length, channels)


def _on_cpu(backbone: Backbone) -> Backbone:
    """A worker with no GPU cannot even read weights that were on one."""
    if backbone.device != CPU:
        backbone = copy.deepcopy(backbone)
        backbone.move(CPU)
    return backbone


class _Replica:
    def __init__(self, backbone: Backbone) -> None:
        self.backbone = backbone
        if ray.get_gpu_ids():
            backbone.move(torch.device("cuda"))

    def forecast(self, contexts: Contexts) -> Forecast:
        with torch.no_grad():
            return self.backbone.run(contexts).map(lambda column: column.to("cpu", copy=True))


@dataclass
class _Excerpt:
    """What the catalog holds on one batch, whose rows are its slots."""

    grid: Grid
    zone: str | None
    period_freqs: tuple[pd.DateOffset, ...]
    covariates: Covariates
    horizon: int
    own_keys: Sequence[SeriesKey]
    own_times: pd.Index
    own_values: Tensor
    own_dynamic: Tensor
    own_static: Tensor

    def keys(self, slot: Tensor) -> list[SeriesKey]:
        return [self.own_keys[row] for row in slot.tolist()]

    def times(self, slot: Tensor, step: Tensor) -> pd.Index:
        return self.own_times[slot.numpy()]

    def values(self, slot: Tensor, cutoff: Tensor, length: int, oldest: Tensor) -> Tensor:
        return last_columns(self.own_values[slot], length)

    def dynamic(self, slot: Tensor, cutoff: Tensor, length: int, oldest: Tensor) -> Tensor:
        return last_columns(self.own_dynamic[slot], length + self.horizon)

    def static(self, slot: Tensor) -> Tensor:
        return self.own_static[slot]


def _detached(batch: Contexts, whole_history: bool) -> Contexts:
    """The batch on the CPU, with nothing of the stream or of the other batches attached."""
    columns: dict[str, Any] = {
        name: value.to("cpu", copy=True) for name, value in vars(batch).items() if isinstance(value, Tensor)
    }
    values = batch.history().cpu() if whole_history else columns["values"]
    dynamic = batch.dynamic(max(values.shape[1], batch.values.shape[1])).cpu()
    static = batch.static().cpu()
    source = batch.catalog
    catalog = _Excerpt(
        source.grid,
        source.zone,
        source.period_freqs,
        source.covariates,
        batch.horizon,
        batch.keys,
        batch.times(),
        values,
        dynamic,
        static,
    )
    return replace(replace(batch, **columns), catalog=catalog, _slot=torch.arange(len(batch)))
