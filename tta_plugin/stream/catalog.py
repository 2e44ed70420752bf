"""The store as one base sees it: with the covariates that this base reads, in its own order."""

from dataclasses import replace
from functools import cached_property

import pandas as pd
import torch
from torch import Tensor

from ..backbones import Backbone
from ..data.covariates import MASK, Covariates
from ..data.panel import SeriesKey
from .store import SeriesStore


class BaseCatalog:
    """See ``backbones.protocol.Catalog``."""

    def __init__(self, store: SeriesStore, backbone: Backbone) -> None:
        self.store = store
        self.backbone = backbone
        self.grid = store.grid
        self.zone = store.zone
        self.period_freqs = store.period_freqs

    @cached_property
    def covariates(self) -> Covariates:
        kept = self.store.kept
        needed = self.backbone.covariates
        if needed is None:
            return kept.among(tuple(name for name in kept.names if name != MASK))
        needed = replace(needed, categorical=kept.among(needed.names).categorical)
        return needed.joined(kept.among((MASK,))) if self.backbone.mask_column else needed

    def keys(self, slot: Tensor) -> list[SeriesKey]:
        return self.store.keys(slot)

    def times(self, slot: Tensor, step: Tensor) -> pd.Index:
        return self.store.times(slot, step)

    def values(self, slot: Tensor, cutoff: Tensor, length: int, oldest: Tensor) -> Tensor:
        return self.store.values(slot, cutoff, length, oldest)

    def dynamic(self, slot: Tensor, cutoff: Tensor, length: int, oldest: Tensor) -> Tensor:
        names = self.covariates
        shape = (len(slot), len(names.dynamic), length + self.store.task.horizon)
        found = torch.full(shape, torch.nan, dtype=torch.float64, device=slot.device)
        for index, name in enumerate(names.dynamic):
            values = self.store.covariate(name, slot, cutoff, length, oldest)
            known = values.shape[1] if name in names.future else length
            found[:, index, :known] = values[:, :known]
        return found

    def static(self, slot: Tensor) -> Tensor:
        columns = [self.store.kept.static.index(name) for name in self.covariates.static]
        return self.store.peek("static")[slot][:, columns]
