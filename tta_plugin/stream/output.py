"""The loop's output, and the cache that answers retries."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from ..adapters import Task, Windows
from ..arrays import NEVER, VALUES_PER_BATCH
from ..backbones import Forecast
from ..combine.chain import Correction, FrozenForecast, Status, quantiles_of
from ..combine.lineup import Lineup
from ..state import State


@dataclass(frozen=True)
class AdaptedForecast:
    """Forecasts as issued, in raw units: ``(rows, horizon)`` or ``(rows, horizon, levels)``."""

    mean: Tensor
    quantiles: Tensor
    base_mean: Tensor
    base_quantiles: Tensor
    status: Tensor
    shares: Tensor | None = None
    """``(rows, experts)``: their weights in the mean."""
    base_samples: Tensor | None = None
    lineup: Lineup | None = None
    """If there are several bases: all their forecasts. The ``base`` columns are then the first one's."""
    windows: Windows | None = None
    origin: tuple[FrozenForecast, Correction] | None = None
    """What it was made from, unless it comes from the cache."""

    @classmethod
    def of(cls, frozen: FrozenForecast, final: Correction) -> "AdaptedForecast":
        base = frozen.base
        levels = frozen.windows.task.levels
        status = final.status
        shares = final.shares
        if (lineup := frozen.lineup) is not None and shares is not None:
            base = lineup.reference()
            shares = with_leader(shares, lineup.leader - lineup.means.shape[1])
            # These two say that the first base stands, which it does not where another one leads.
            uncorrected = (status == Status.NO_GAIN_YET) | (status == Status.LOSING)
            status = status.masked_fill(uncorrected & (lineup.leader > 0), Status.ADAPTED)
        quantiles = final.quantiles.expand(-1, -1, len(levels))
        base_quantiles = quantiles_of(base).expand(-1, -1, len(levels))
        columns = (final.mean, quantiles, base.mean, base_quantiles, status, shares, base.samples)
        return cls(*columns, lineup, frozen.windows, (frozen, final))

    def after(self, lead_time: int) -> "AdaptedForecast":
        """Without the leads of the lead time."""
        if not lead_time:
            return self
        names = ("mean", "quantiles", "base_mean", "base_quantiles", "base_samples")
        columns = {
            name: column[:, lead_time:] for name in names if (column := getattr(self, name)) is not None
        }
        return replace(self, **columns, lineup=self.lineup and self.lineup.after(lead_time))

    @classmethod
    def join(cls, parts: Sequence["AdaptedForecast"]) -> "AdaptedForecast":
        """Without the samples. Point forecasts keep their one column for all levels."""

        def joined(name: str) -> Tensor:
            columns = [getattr(part, name) for part in parts]
            if columns[0].ndim == 3 and all(column.stride(2) == 0 for column in columns):
                return torch.cat([column[..., :1] for column in columns]).expand(-1, -1, columns[0].shape[2])
            return torch.cat(columns)

        has_shares = all(part.shares is not None for part in parts)
        lineups = [part.lineup for part in parts if part.lineup is not None]
        lineup = Lineup.join(lineups) if lineups else None
        columns = {name: joined(name) for name in ForecastCache.columns + ("shares",) * has_shares}
        return cls(**columns, lineup=lineup, windows=None, origin=None)


def with_leader(shares: Tensor, column: Tensor) -> Tensor:
    """``(rows, experts)``, with what the experts leave of 1 added to the ``column`` of each row's leader."""
    rows = torch.arange(len(shares), device=shares.device)
    return shares.index_put((rows, column), 1 - shares.sum(1), accumulate=True)


Answers = Iterator[tuple[np.ndarray, AdaptedForecast]]
"""The positions of some of a panel's requests, and their forecasts."""


class ForecastCache(State):
    """Each series' latest forecast, kept so that a retry returns it unchanged."""

    columns: tuple[str, ...] = ("mean", "quantiles", "base_mean", "base_quantiles", "status")

    def __init__(self, task: Task, longest_context: int, device: torch.device) -> None:
        self.longest_context = longest_context
        mean = torch.zeros(task.horizon, dtype=torch.float64)
        quantiles = torch.zeros(task.horizon, len(task.levels), dtype=torch.float64)
        rows = dict(zip(self.columns, (mean, quantiles, mean, quantiles, torch.tensor(0)), strict=True))
        rows |= {"cutoff": torch.tensor(NEVER), "shown": torch.tensor(0), "revised": torch.tensor(False)}
        super().__init__(per_series=rows)
        self.to(device)

    def store(self, windows: Windows, forecast: AdaptedForecast) -> None:
        self["cutoff"].scatter_reduce_(0, windows.slot, windows.cutoff, "amax")
        rows = self.has_cutoff(windows.slot, windows.cutoff).nonzero()[:, 0]
        slot = windows.slot[rows]
        for name in self.columns:
            self.put(name, slot, getattr(forecast, name)[rows])
        self["shown"][slot] = self._shown(windows)[rows]
        self["revised"][slot] = False

    def has_cutoff(self, slot: Tensor, cutoff: Tensor) -> Tensor:
        return self.peek("cutoff")[slot] == cutoff

    def holds(self, windows: Windows) -> bool:
        """Whether all these forecasts were issued already, from the same input."""
        same_input = (self["shown"][windows.slot] == self._shown(windows)) & ~self["revised"][windows.slot]
        return bool((self.has_cutoff(windows.slot, windows.cutoff) & same_input).all())

    def came_from(self, slot: Tensor, base: Forecast) -> bool:
        """Whether the base's forecasts behind these were the same."""
        quantiles = quantiles_of(base)
        pairs = (("base_mean", base.mean), ("base_quantiles", quantiles))
        return all(self.peek(name)[slot].isclose(value, 0, 0, equal_nan=True).all() for name, value in pairs)

    def recall(self, windows: Windows) -> AdaptedForecast:
        columns = {name: self.peek(name)[windows.slot] for name in self.columns}
        return AdaptedForecast(**columns, lineup=None, windows=windows, origin=None)

    def _shown(self, windows: Windows) -> Tensor:
        return windows.context_length.clamp(max=self.longest_context)


def in_large_parts(answers: Answers) -> Answers:
    """The answers joined, since work on a few rows at a time is mostly overhead."""
    waiting: list[tuple[np.ndarray, AdaptedForecast]] = []
    values = 0
    for answer in chain(answers, [None]):
        if answer is not None:
            waiting.append(answer)
            values += answer[1].mean.numel()
        if waiting and (answer is None or values >= VALUES_PER_BATCH // 16):
            rows, parts = zip(*waiting, strict=True)
            yield np.concatenate(rows), AdaptedForecast.join(parts)
            waiting = []
            values = 0
