"""Several bases' forecasts side by side, and which of them each row's correction starts from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ..adapters import Windows
from ..arrays import OUTER_DECILE, take_rows
from ..backbones import Forecast


@dataclass(frozen=True)
class Lineup:
    """In raw units, NaN where a base failed."""

    means: Tensor
    """``(rows, bases, horizon)``"""
    quantiles: Tensor
    """``(rows, bases, horizon, levels)``"""
    samples: Tensor | None
    """``(rows, horizon, samples)``: the first base's."""
    leader: Tensor
    """``(rows,)``: the base to start from. It is the series' leader or, if that failed, the next best."""
    stands_in: Tensor
    """``(rows,)``: whether it is the next best."""

    @classmethod
    def of(cls, forecasts: list[Forecast], failed: Tensor, handicaps: Tensor) -> Self:
        """``failed`` and ``handicaps`` are ``(rows, bases)``. A series' leader has the least handicap."""
        means = torch.stack([each.mean for each in forecasts], 1)
        quantiles = torch.stack([each.quantiles for each in forecasts if each.quantiles is not None], 1)
        means[failed] = quantiles[failed] = torch.nan
        leader = handicaps.masked_fill(failed, torch.inf).argmin(1)
        return cls(means, quantiles, forecasts[0].samples, leader, leader != handicaps.argmin(1))

    @classmethod
    def join(cls, parts: Sequence["Lineup"]) -> Self:
        """Without the samples."""
        names = ("means", "quantiles", "leader", "stands_in")
        return cls(
            samples=None, **{name: torch.cat([getattr(part, name) for part in parts]) for name in names}
        )

    def __getitem__(self, rows: slice) -> "Lineup":
        return Lineup(**take_rows(vars(self), rows))

    def after(self, lead_time: int) -> "Lineup":
        """Without the leads of the lead time, and without the samples."""
        return replace(
            self, means=self.means[:, :, lead_time:], quantiles=self.quantiles[:, :, lead_time:], samples=None
        )

    @property
    def failed(self) -> Tensor:
        """``(rows, bases)``"""
        return self.means[:, :, 0].isnan()

    def comparable(self, in_sample: Tensor) -> Tensor:
        """``(rows, bases)``: which can fairly be compared with the leading base. One ``in_sample`` cannot."""
        return ~in_sample & ~in_sample.gather(1, self.leader[:, None])

    def leading(self) -> Forecast:
        return self._chosen(self.leader)

    def reference(self) -> Forecast:
        """The first base's forecast or, where it failed, the leading one. The samples stay the first's."""
        return replace(self._chosen(self.leader * self.failed[:, 0]), samples=self.samples)

    def scaled(self, windows: Windows) -> Tensor:
        """``(rows, bases, horizon, 3)``: each one's ``frozen`` and ``spread`` as the leader of these windows.

        One that failed has those of the leading base.
        """
        deciles = self.quantiles[..., [windows.task.levels.index(level) for level in (0.1, 0.5, 0.9)]]
        spread = windows.to_scale(deciles).sort().values.diff() / OUTER_DECILE
        found = torch.cat([windows.to_scale(self.means)[..., None], spread], -1)
        leading = torch.cat([windows.frozen[..., None], windows.spread], -1)
        return found.where(found.isfinite(), leading[:, None])

    def average_and_each(self) -> list[Forecast]:
        """The plain average of those that answered, and then each base alone."""
        each = map(Forecast, self.means.unbind(1), self.quantiles.unbind(1))
        return [Forecast(self.means.nanmean(1), self.quantiles.nanmean(1)), *each]

    def _chosen(self, base: Tensor) -> Forecast:
        rows = torch.arange(len(base), device=base.device)
        return Forecast(self.means[rows, base], self.quantiles[rows, base])
