"""Steps 5 and 6 of the loop. All values are in scaled units, measured from the frozen mean."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..adapters import Feedback, Proposal
from ..adapters.windows import ERROR_LIMIT
from ..state import State
from .calibration import Calibration
from .error_size import ErrorSize
from .guard import BASE, MEAN, MEDIAN, RECENT, WIDTH, Guard


@dataclass(frozen=True)
class Combined:
    mean: Tensor
    """``(rows, horizon)``"""
    quantiles: Tensor
    """``(rows, horizon, levels)``"""
    offers: Tensor
    """``(rows, horizon, 3, sources)``: each source's mean, median and width, for ``Combiner.learn``."""
    uncalibrated: Tensor
    """``(rows, horizon, levels)``, likewise."""


class Combiner:
    """Weighs means, medians, and the shapes of quantiles about their medians, each on its own."""

    def __init__(
        self,
        horizon: int,
        levels: tuple[float, ...],
        adapters: int,
        guard: bool,
        calibrate: bool,
        device: torch.device,
    ) -> None:
        self.guarded, self.calibrated = guard, calibrate
        self.guard = Guard(horizon, adapters, device)
        self.error_size = ErrorSize(horizon, device)
        self.calibration = Calibration(horizon, levels, device)
        self.low, self.middle, self.high = (levels.index(level) for level in (0.1, 0.5, 0.9))
        self.normal = torch.special.ndtri(torch.tensor(levels, device=device))

    def states(self) -> dict[str, State]:
        states = {name: getattr(self, name).record.state for name in ("guard", "error_size", "calibration")}
        return states | {"coherence": self.guard.coherence.state}

    def spread(self, quantiles: Tensor) -> Tensor:
        """``(..., 2)``: the deviations of the normals that match the outer deciles, below and above."""
        return quantiles[..., [self.low, self.middle, self.high]].diff() / self.normal[self.high]

    def shares(self, slot: Tensor) -> Tensor:
        """``(adapters,)``: their weights in the mean, averaged over these series and the leads."""
        record, count = self.guard.record, self.guard.adapters
        weights = record.fit(slot).mean(0)[record.block, MEAN, :count].mean(0).nan_to_num()
        return weights if self.guarded else torch.ones_like(weights) / max(count, 1)

    def combine(self, slot: Tensor, base: Tensor, proposals: Sequence[Proposal]) -> Combined:
        """From the base's sorted quantiles and the proposals. Where one is not finite, the base stands."""
        count, centre = len(proposals), base[..., self.middle, None]
        recent = self.error_size.width(slot)[..., None] * self.normal
        # A base that gives no interval borrows that of its recent errors.
        has_width = (base[..., -1] > base[..., 0]).any(1)[:, None, None]
        shapes = {RECENT: recent, BASE: (base - centre).where(has_width | (not self.calibrated), recent)}
        offers = base.new_zeros(*base.shape[:2], 3, count + 2)
        for index, proposal in enumerate(proposals):
            offers[..., MEAN, index] = offers[..., MEDIAN, index] = _limited(proposal.mean)
            if proposal.quantiles is not None:
                median = proposal.quantiles[..., self.middle, None]
                offers[..., MEDIAN, index] = _limited(median - centre)[..., 0]
                shapes[index] = _limited(proposal.quantiles - median).where(median.isfinite(), shapes[BASE])
        for index, shape in shapes.items():
            offers[..., WIDTH, index] = (shape[..., self.high] - shape[..., self.low]) / (
                2 * self.normal[self.high]
            )

        weights = self.guard.weights(slot)
        shares = weights[..., :WIDTH, :count] if self.guarded else 1 / count
        shifts = (offers[..., :WIDTH, :count] * shares).sum(-1)
        if self.calibrated:
            parts = [weights[..., WIDTH, index, None] * shape for index, shape in shapes.items()]
        elif self.guarded:
            parts = [shapes[BASE]]
        else:
            parts = [shapes.get(index, shapes[BASE]) / count for index in range(count)]
        quantiles = sum(parts, centre + shifts[..., MEDIAN, None])
        issued = self.calibration.apply(slot, quantiles) if self.calibrated else quantiles
        return Combined(shifts[..., MEAN], issued, offers, quantiles)

    def learn(self, feedback: Feedback, offers: Tensor, uncalibrated: Tensor) -> None:
        for state in self.states().values():
            state.own()
        median = uncalibrated[..., self.middle]
        if self.guarded or self.calibrated:
            self.guard.learn(feedback, offers, median, self.spread(uncalibrated).mean(-1))
        if self.calibrated:
            self.error_size.learn(feedback, (feedback.residual - median).abs())
            self.calibration.learn(feedback, uncalibrated)


def _limited(values: Tensor) -> Tensor:
    return values.nan_to_num(0.0, 0.0, 0.0).clamp_(-ERROR_LIMIT, ERROR_LIMIT)
