"""What the loop asks of a frozen forecaster."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Protocol

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..arrays import converted, runs, take_rows
from ..data.columns import Columns
from ..data.covariates import Covariates, is_label_field
from ..data.grid import Grid
from ..data.panel import SeriesKey
from .gaps import has_begun
from .precision import in_bfloat16

WILD_SAMPLE = 3.0
"""A sample is wild if it lies beyond the range of the context and the other samples by so many times that."""


class Catalog(Protocol):
    """What the stream knows of the series beyond the values shown. Nothing in it is from the future."""

    grid: Grid
    zone: str | None
    period_freqs: tuple[pd.DateOffset, ...]
    """Those of the GluonTS entries, if the data came as such."""

    @property
    def covariates(self) -> Covariates: ...

    def keys(self, slot: Tensor) -> Sequence[SeriesKey]: ...

    def times(self, slot: Tensor, step: Tensor) -> pd.Index: ...

    def values(self, slot: Tensor, cutoff: Tensor, length: int, oldest: Tensor) -> Tensor: ...

    def dynamic(self, slot: Tensor, cutoff: Tensor, length: int, oldest: Tensor) -> Tensor: ...

    def static(self, slot: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Contexts:
    """One row per series and cutoff."""

    values: Tensor
    """``(rows, time)``, float64 in raw units, NaN where missing. The last column is the cutoff."""
    window: Tensor
    """``(rows,)``. Adjacent rows with one number are the channels of one multivariate window."""
    seed: Tensor
    """``(rows,)``, for a base that draws samples."""
    cutoff: Tensor
    """``(rows,)``, in steps of ``catalog.grid``."""
    phase: Tensor
    """``(rows,)``: where the series' times fall within a step."""
    horizon: int
    season: int
    levels: tuple[float, ...]
    """The quantile levels that the loop works with."""
    catalog: Catalog
    _slot: Tensor
    _oldest: Tensor
    lead_time: int = 0
    """So many first leads of the horizon are not issued. They must still be finite."""
    autocast: bool = False
    """Whether the base's ``trunk`` may run in bfloat16."""
    altered: bool = False
    """Whether an adapter has changed ``values``. Then only the mean is used."""

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | Tensor) -> "Contexts":
        return Contexts(**take_rows(vars(self), rows))

    @property
    def channels(self) -> Tensor:
        """``(rows,)``: how many rows each row's window has."""
        sizes = self.window.unique_consecutive(return_counts=True)[1]
        return sizes.repeat_interleave(sizes)

    @property
    def first_of_window(self) -> Tensor:
        """``(rows,)``: the first row of each row's window."""
        _, window, sizes = self.window.unique_consecutive(return_inverse=True, return_counts=True)
        return (sizes.cumsum(0) - sizes)[window]

    @property
    def moment(self) -> Tensor:
        """``(rows,)``. Adjacent rows with one number end at the same time."""
        return runs(self.cutoff, self.phase)

    @property
    def held(self) -> Tensor:
        """``(rows,)``: how many steps of history the base may read."""
        return self.cutoff - self._oldest + 1

    @property
    def lengths(self) -> Tensor:
        """``(rows,)``: how many of the columns lie within the series. Those before are padding."""
        held = self.held.clamp(1, self.values.shape[1])
        return held.maximum(has_begun(self.values).sum(1)) if self.altered else held

    @property
    def keys(self) -> Sequence[SeriesKey]:
        return self.catalog.keys(self._slot)

    def times(self) -> pd.Index:
        """Each row's cutoff as a local time."""
        return self.catalog.times(self._slot, self.cutoff)

    def history(self, length: int | None = None) -> Tensor:
        """``(rows, length)``: the values as they arrived, unaltered. By default all that are held."""
        length = length or int(self.held.max())
        return self.catalog.values(self._slot, self.cutoff, length, self._oldest)

    def dynamic(self, length: int | None = None) -> Tensor:
        """``(rows, covariates, time + horizon)``: past covariates, then future ones; NaN where unknown."""
        return self.catalog.dynamic(self._slot, self.cutoff, length or self.values.shape[1], self._oldest)

    def numeric_covariates(self) -> tuple[Covariates, Tensor]:
        """The names and ``dynamic`` values of all covariates but those with labels other than 0 and 1."""
        names = self.catalog.covariates
        values = self.dynamic()
        kept = [
            index
            for index, name in enumerate(names.dynamic)
            if name not in names.categorical or not (is_label_field(name) or (values[:, index] > 1).any())
        ]
        return names.among(tuple(names.dynamic[index] for index in kept)), values[:, kept]

    def static(self) -> Tensor:
        """``(rows, covariates)``, NaN where none was given."""
        return self.catalog.static(self._slot)


@dataclass(frozen=True)
class Forecast:
    """Forecasts in raw units."""

    mean: Tensor
    """``(rows, horizon)``"""
    quantiles: Tensor | None = None
    """``(rows, horizon, levels)``, at the backbone's ``levels`` or, if it has none, the contexts'."""
    samples: Tensor | None = None
    """``(rows, horizon, samples)``"""

    @classmethod
    def of_samples(cls, samples: Tensor, context: Tensor | None = None) -> "Forecast":
        """With the mean of all but the wild samples, one of which would carry it away.

        The ``(rows, time)`` context tells a wild sample from a rare one, such as a sale among zeros.
        """
        samples = samples if context is None else converted(samples, context)
        ordered = samples.detach().sort().values
        outer = min(1 + samples.shape[-1] // 20, (samples.shape[-1] - 1) // 2)
        low = ordered[..., outer, None]
        high = ordered[..., -1 - outer, None]
        if context is not None:
            low = low.minimum(context.detach().nan_to_num(torch.inf).amin(1)[:, None, None])
            high = high.maximum(context.detach().nan_to_num(-torch.inf).amax(1)[:, None, None])
        margin = WILD_SAMPLE * (high - low)
        tame = (samples >= low - margin) & (samples <= high + margin)
        return cls(samples.where(tame, 0.0).sum(-1) / tame.sum(-1), samples=samples)

    @classmethod
    def join(cls, parts: Sequence["Forecast"]) -> "Forecast":
        """A part that lacks the quantiles or samples of the others has its mean in their place."""

        def joined(columns: list[Tensor | None]) -> Tensor | None:
            width = max((column.shape[-1] for column in columns if column is not None), default=0)
            filled = (
                part.mean[..., None].expand(-1, -1, width) if column is None else column
                for part, column in zip(parts, columns, strict=True)
            )
            return torch.cat(list(filled)) if width else None

        mean = torch.cat([part.mean for part in parts])
        return cls(mean, joined([part.quantiles for part in parts]), joined([part.samples for part in parts]))

    def __getitem__(self, rows: slice) -> "Forecast":
        return self.map(lambda column: column[rows])

    def map(self, change: Callable[[Tensor], Tensor]) -> "Forecast":
        rest = (None if column is None else change(column) for column in (self.quantiles, self.samples))
        return Forecast(change(self.mean), *rest)


class Backbone(ABC):
    """A frozen forecaster. A row's forecast must not depend on rows of other windows."""

    context_length: int | None = None
    """The most that it reads, if it knows."""
    fixed_context = False
    """Whether it must be given exactly ``context_length`` columns."""
    reads_context = True
    """False if another context would not change its answer."""
    reads_history = False
    """Whether it asks ``Contexts.history`` for more than its context."""
    prediction_length: int | None = None
    """Its own horizon, if it has one."""
    fixed_horizon = False
    """Whether it can forecast no further than that."""
    lead_time = 0
    """The steps that it skips before its own horizon."""
    levels: tuple[float, ...] = ()
    """The levels of its quantiles, if they are fixed."""
    joint = False
    """Whether the univariate series on one time grid form one window."""
    channels: int | None = None
    """How many series such a window must have."""
    covariates: Covariates | None = Covariates()
    """Those that it needs; ``None`` if it takes whichever come."""
    is_trained = False
    """Whether it may have been trained on the user's series. Its forecasts of their past then flatter it."""
    trained_until: Any = None
    """The last time that it was trained on, if it knows."""
    columns = Columns()
    """The names of the id, time and target columns that it was trained on, if it knows."""
    hierarchy: tuple[tuple[Any, Any], ...] = ()
    """Pairs of a member and its total, if its forecasts add up."""
    mask_column: str | None = None
    """The column in which its library marks with 0 the rows that are not real. It is then given ``MASK``."""
    two_sided = False
    """Whether the mean keeps a true gradient to ``Contexts.values``."""
    stand_in = False
    """Whether it answers altered contexts with a smooth stand-in for its usual mean."""
    batch_factor = 1
    """How many times the usual batch it takes, if its work per row is small."""
    module: torch.nn.Module | None = None
    """Its weights, if torch holds them."""
    trunk: tuple[torch.nn.Module, ...] = ()
    """The parts of it that do most of the work, and see only scaled values. These may run in bfloat16."""
    source: str | None = None
    """The hub id or folder that it came from, if it knows."""

    @abstractmethod
    def forecast(self, contexts: Contexts) -> Forecast:
        """The forecasts, in any floating type and on any device."""

    def forecast_batches(self, batches: Sequence[Contexts]) -> Iterable[Forecast]:
        """The frozen forecasts of several batches, which need no gradient."""
        return map(self.run, batches)

    def run(self, contexts: Contexts) -> Forecast:
        """``forecast``, at the precision that is asked for."""
        if not contexts.autocast:
            return self.forecast(contexts)
        with in_bfloat16(self.trunk, self.device):
            return self.forecast(contexts)

    @property
    def device(self) -> torch.device:
        return self.weight().device

    def move(self, device: torch.device) -> None:
        """Put its model on this device, in place. This is only asked of a copy."""
        if self.module is not None:
            self.module.to(device)

    def weight(self) -> Tensor:
        """A tensor with the type and device that the model expects."""
        weights = () if self.module is None else chain(self.module.parameters(), self.module.buffers())
        return next((weight for weight in weights if weight.is_floating_point()), torch.empty(0))

    def weights(self) -> Iterable[Any]:
        return () if self.module is None else self.module.state_dict().values()

    def own_horizon(self, context_length: int, channels: int) -> int | None:
        return self.prediction_length

    def passes(self, horizon: int) -> int:
        """About how many times its model runs for one forecast. It bounds the automatic warm-up."""
        return 1

    def own_lead_time(self, grid: Grid | None) -> int:
        return self.lead_time

    def require_leads(self, lead_time: int, prediction_length: int, grid: Grid) -> None:
        """Refuse to be asked for steps that it cannot forecast."""
        skipped = self.own_lead_time(grid)
        if lead_time < skipped:
            raise ValueError(
                f"The base's forecasts start {skipped} steps after the next one: pass lead_time={skipped}."
            )
        self.require_horizon(lead_time - skipped + prediction_length, lead_time > skipped)

    def require_horizon(self, horizon: int, with_lead_time: bool = False) -> None:
        if self.fixed_horizon and horizon > (own := self.prediction_length or horizon):
            asked = "prediction_length" + " with the lead time" * with_lead_time
            raise ValueError(f"{asked} is {horizon}, but the base forecasts only {own} steps.")

    def fingerprint(self, context_length: int, channels: int) -> list[Any]:
        """Text and numbers that tell this base from another, or from itself retrained."""
        return [type(self).__name__] if self.module is None else [type(self).__name__, self.digest()]

    def digest(self) -> str:
        """A checksum of a sample of its weights."""
        digest = hashlib.sha256()
        for weight in self.weights():
            if isinstance(weight, Tensor) and weight.is_floating_point() and weight.numel() > 0:
                sample = weight.flatten()[:: 1 + weight.numel() // 4096]
                digest.update(sample.float().cpu().numpy().tobytes())
        return digest.hexdigest()[:24]

    def has_gradient(self, context_length: int, channels: int) -> bool:
        return self.two_sided

    def cutoffs(self, keys: Sequence[SeriesKey], grid: Grid) -> tuple[np.ndarray, np.ndarray] | None:
        """If it answers at some cutoffs only: those, as positions in ``keys`` and steps, in order."""
        return None


def copy_traits(source: Backbone, wrapper: Backbone) -> None:
    """Give a wrapper the attributes that describe the backbone inside it."""
    for name, default in vars(Backbone).items():
        if not (name.startswith("_") or callable(default) or isinstance(default, property)):
            setattr(wrapper, name, getattr(source, name))


def in_parts(contexts: Contexts, label: Tensor, forecast: Callable[[Contexts], Forecast]) -> Forecast:
    """Forecast the rows with each ``label`` apart, and return all in their order."""
    sizes = label.unique(return_counts=True)[1].tolist()
    if len(sizes) == 1:
        return forecast(contexts)
    order = label.argsort(stable=True)
    joined = Forecast.join([forecast(contexts[rows]) for rows in order.split(sizes)])
    return joined.map(lambda column: column[order.argsort().to(column.device)])
