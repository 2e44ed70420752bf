"""What a ``NeuralForecast`` object does to the data before its models see them."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from coreforecast.grouped_array import GroupedArray
from torch import Tensor

from ..arrays import VALUES_PER_BATCH, converted
from ..data.columns import Columns
from ..data.covariates import MASK, Covariates, label_code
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
        self.columns = Columns() if owner is None else Columns(owner.id_col, owner.time_col, owner.target_col)
        self.conformal: Any = getattr(owner, "prediction_intervals", None)
        self.last_time = max(getattr(owner, "last_dates", ()), default=None)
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
        scaled = [name for name in (self.target, *names.dynamic) if name in self.scalers]
        statistics = self._statistics(contexts, scaled) if scaled else {}
        for index, name in enumerate(names.dynamic):
            if name in self.vocabularies:
                covariates[:, index] = self._encode(name, covariates[:, index])
            elif name in self.scalers:
                covariates[:, index] = self._scale(covariates[:, index], statistics[name])
        if not self.scalers:
            return target, covariates, lambda forecast: forecast
        own = statistics[self.target]
        return self._scale(target, own), covariates, lambda forecast: self._unscale(forecast, own)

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
            place = self.places_of(contexts)
            for row in (missing & ((place < 0) | (name not in columns))).nonzero()[:1, 0].tolist():
                raise ValueError(
                    f"The base needs the static covariate {name!r} of series {contexts.keys[row][0]!r}: "
                    "add it as a column of the frame, or to the entry's feat_static_real."
                )
            if missing.any():
                static[missing, index] = self.dataset.static[place[missing], columns.index(name)].to(static)
        return static

    def places_of(self, contexts: Contexts) -> Tensor:
        """Each row's place among the training series, or -1. A multivariate entry holds them in order."""
        whole = (contexts.channels == len(self.places)).tolist()
        return torch.tensor(
            [
                self.places.get(id, -1) if channel is None else channel if complete else -1
                for (id, channel), complete in zip(contexts.keys, whole, strict=True)
            ]
        )

    def _statistics(self, contexts: Contexts, names: list[str]) -> dict[str, Tensor]:
        """Each column's ``(rows, 2)``, fitted to the unmasked history at each cutoff, as in ``predict``."""
        given = contexts.catalog.covariates.dynamic
        length = int(contexts.held.max())
        size = 1 + VALUES_PER_BATCH // (length * (1 + len(given)))
        parts: dict[str, list[Tensor]] = {name: [] for name in names}
        for start in range(0, len(contexts), size):
            part = contexts[start : start + size]
            columns = dict(zip(given, part.dynamic(length)[..., :length].unbind(1), strict=True))
            columns[self.target] = target = part.history(length)
            masked = target.isnan() & ~columns.get(MASK, target).isnan()
            for name in names:
                available = columns[name].masked_fill(masked, torch.nan)
                parts[name].append(self._fitted(self.scalers[name], available))
        return {name: torch.cat(found).to(contexts.values.device) for name, found in parts.items()}

    def _fitted(self, scaler: Any, history: Tensor) -> Tensor:
        seen = ~history.isnan()
        seen[:, -1] |= ~seen.any(1)
        ends = seen.sum(1).cumsum(0).cpu().numpy()
        grouped = GroupedArray(history[seen].nan_to_num().float().cpu().numpy(), np.append(0, ends))
        return torch.tensor(copy.copy(scaler).fit(grouped).stats_).double().nan_to_num()

    def _scale(self, values: Tensor, statistics: Tensor) -> Tensor:
        first, second = statistics[:, :, None].unbind(1)
        if not self.box_cox:
            return (values - first) / _usable(second)
        power = first.where(first.abs() > 1e-9, 1e-9)
        return (values.sign() * values.abs().clamp(min=1e-12) ** power - 1) / power

    def _unscale(self, scaled: Tensor, statistics: Tensor) -> Tensor:
        first, second = statistics.view(-1, 2, *[1] * (scaled.ndim - 1)).unbind(1)
        scaled = converted(scaled, statistics)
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


def conformal_scores(owner: Any, name: str) -> Tensor | None:
    """``(series, windows, horizon)``: a model's absolute errors, if it has conformal intervals."""
    table = getattr(owner, "_cs_df", None)
    if table is None or name not in table.columns:
        return None
    return (
        torch.tensor(table[name].to_numpy()).double().view(-1, owner.prediction_intervals.n_windows, owner.h)
    )


def conformal_offsets(scores: Tensor, preparation: Preparation, contexts: Contexts) -> Tensor:
    """``(rows, horizon, levels)``: how far the quantiles lie from the mean; 0 for a new series."""
    place = preparation.places_of(contexts)
    errors = scores[place, :, : contexts.horizon] * (place >= 0)[:, None, None]
    levels = errors.new_tensor(contexts.levels)
    if preparation.conformal.method == "conformal_distribution":
        return torch.cat([-errors, errors], 1).quantile(levels, dim=1).movedim(0, -1)
    return errors.quantile(levels.maximum(1 - levels), dim=1).movedim(0, -1) * (levels - 0.5).sign()


def _usable(scale: Tensor) -> Tensor:
    return scale.where(scale.abs() >= torch.finfo(torch.float32).eps, 1.0)
