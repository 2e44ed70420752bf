"""What a ``NeuralForecast`` object does to the data before its models see them."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from coreforecast.grouped_array import GroupedArray
from torch import Tensor

from ..data.covariates import Covariates, label_code
from .protocol import Contexts


class Preparation:
    """The order of the series, local scalers, vocabularies and static table. A bare model has none."""

    def __init__(self, owner: Any) -> None:
        ids = getattr(owner, "uids", None)
        self.places = {id: place for place, id in enumerate([] if ids is None else ids.to_list())}
        self.scalers = getattr(owner, "scalers_", {})
        self.static_scalers = getattr(owner, "static_scalers_", {})
        self.vocabularies = getattr(owner, "categorical_vocab_", None) or {}
        self.target = getattr(owner, "target_col", "y")
        self.dataset: Any = getattr(owner, "dataset", None)
        self.box_cox = getattr(owner, "local_scaler_type", None) == "boxcox"

    def order(self, contexts: Contexts) -> Tensor:
        """The rows by window, and within one as the series were in training; failing that, sorted."""
        keys = contexts.keys
        distinct = sorted(
            set(keys), key=lambda key: (self.places.get(key[0], -1), isinstance(key[0], str), key)
        )
        ranks = {key: rank for rank, key in enumerate(distinct)}
        return (
            contexts.window * len(ranks) + contexts.window.new_tensor([ranks[key] for key in keys])
        ).argsort()

    def temporal(
        self, contexts: Contexts, target: Tensor, covariates: Tensor, names: Covariates
    ) -> tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]:
        """The target and covariates in the model's units, and the map from those back to the target's."""
        covariates = covariates.clone()
        for index, name in enumerate(names.dynamic):
            if name in self.vocabularies:
                covariates[:, index] = self._encode(name, covariates[:, index])
            elif name in self.scalers:
                covariates[:, index] = self._scale(covariates[:, index], self._statistics(contexts, name))
        if not self.scalers:
            return target, covariates, lambda forecast: forecast
        statistics = self._statistics(contexts, self.target)
        return self._scale(target, statistics), covariates, lambda scaled: self._unscale(scaled, statistics)

    def static(self, contexts: Contexts, names: tuple[str, ...]) -> Tensor:
        """``(rows, covariates)``: as given with the data or, failing that, in training."""
        given = contexts.static()
        trained = getattr(self.dataset, "static_cols", None)
        columns = [] if trained is None else list(trained)
        static = given.clone()
        for index, name in enumerate(names):
            if name in self.vocabularies:
                static[:, index] = self._encode(name, given[:, index])
            elif name in self.static_scalers:
                scaler = self.static_scalers[name]
                values = GroupedArray(given[:, index].float().cpu().numpy().copy(), np.array([0, len(given)]))
                static[:, index] = torch.from_numpy(scaler.transform(values))
            missing = given[:, index].isnan().cpu()
            place = self._places(contexts)
            for row in (missing & ((place < 0) | (name not in columns))).nonzero()[:1, 0].tolist():
                raise ValueError(
                    f"The base needs the static covariate {name!r} of series {contexts.keys[row][0]!r}: "
                    "add it as a column of the frame, or to the entry's feat_static_real."
                )
            if missing.any():
                static[missing, index] = self.dataset.static[place[missing], columns.index(name)].to(static)
        return static

    def _places(self, contexts: Contexts) -> Tensor:
        """Each row's place among the training series, or -1. A multivariate entry holds them in order."""
        whole = (contexts.channels == len(self.places)).tolist()
        return torch.tensor(
            [
                self.places.get(id, -1) if channel is None else channel if complete else -1
                for (id, channel), complete in zip(contexts.keys, whole, strict=True)
            ]
        )

    def _statistics(self, contexts: Contexts, name: str) -> Tensor:
        """``(rows, 2)``: from training or, for a new series, from its history as in ``predict(df)``."""
        scaler = self.scalers[name]
        place = self._places(contexts)
        statistics = torch.tensor(scaler.stats_)[place].double()
        if (place < 0).any():
            new = contexts[(place < 0).to(contexts.window.device)]
            history = new.history()
            if name != self.target:
                index = new.catalog.covariates.dynamic.index(name)
                history = new.dynamic(history.shape[1])[:, index, : history.shape[1]]
            seen = ~history.isnan()
            ends = seen.sum(1).cumsum(0).cpu().numpy()
            grouped = GroupedArray(history[seen].float().cpu().numpy(), np.append(0, ends))
            statistics[place < 0] = torch.tensor(copy.copy(scaler).fit(grouped).stats_).double().nan_to_num()
        return statistics.to(contexts.values.device)

    def _scale(self, values: Tensor, statistics: Tensor) -> Tensor:
        first, second = statistics[:, :, None].unbind(1)
        if not self.box_cox:
            return (values - first) / _usable(second)
        power = first.where(first.abs() > 1e-9, 1e-9)
        return (values.sign() * values.abs().clamp(min=1e-12) ** power - 1) / power

    def _unscale(self, scaled: Tensor, statistics: Tensor) -> Tensor:
        first, second = statistics.view(-1, 2, *[1] * (scaled.ndim - 1)).unbind(1)
        scaled = scaled.to(statistics)
        if not self.box_cox:
            return scaled * _usable(second) + first
        power = first.where(first.abs() > 1e-9, 1e-9)
        raised = scaled * power + 1
        return raised.sign() * raised.abs() ** (1 / power)

    def _encode(self, name: str, labels: Tensor) -> Tensor:
        """The model's code of each label; 0 for one that it has not seen."""
        known = labels.new_tensor(
            sorted((label_code(key), code) for key, code in self.vocabularies[name].items())
        )
        place = torch.searchsorted(known[:, 0].contiguous(), labels.contiguous()).clamp(max=len(known) - 1)
        return known[place, 1] * (known[place, 0] == labels)


def _usable(scale: Tensor) -> Tensor:
    return scale.where(scale.abs() >= torch.finfo(torch.float32).eps, 1.0)
