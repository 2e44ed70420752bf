"""Steps 5 and 6 of the loop. All values are in scaled units, measured from the frozen mean."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from ..adapters import Feedback, Proposal
from ..adapters.windows import ERROR_LIMIT
from ..arrays import batches
from ..state import SharesConstants, State
from .calibration import Calibration
from .error_size import ErrorSize
from .guard import BASE, MEAN, MEDIAN, RECENT, WIDTH, Guard
from .record import Blocks, Evidence

ERRORS_PER_PART = 2**18


@dataclass(frozen=True)
class Correction:
    """What is added to the base's forecast."""

    mean: Tensor
    """``(rows, horizon)``"""
    quantiles: Tensor
    """``(rows, horizon, levels)``, or with one column if all move together."""
    shares: Tensor
    """``(rows, adapters)``: their weights in the mean, averaged over the leads."""

    @classmethod
    def join(cls, parts: Sequence["Correction"]) -> "Correction":
        if len(parts) == 1:
            return parts[0]
        levels = max(part.quantiles.shape[2] for part in parts)
        columns = ((part.mean, part.quantiles.expand(-1, -1, levels), part.shares) for part in parts)
        return cls(*map(torch.cat, zip(*columns, strict=True)))


class Combiner(SharesConstants):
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
        self.guarded, self.calibrated, self.adapters = guard, calibrate, adapters
        self.learns = adapters > 0 and (guard or calibrate)
        self.blocks = Blocks(horizon, device)
        self.guard = Guard(self.blocks, adapters)
        self.error_size = ErrorSize(self.blocks)
        self.calibration = Calibration(self.blocks, levels)
        self.low, self.middle, self.high = (levels.index(level) for level in (0.1, 0.5, 0.9))
        self.normal = torch.special.ndtri(torch.tensor(levels, device=device))

    def states(self) -> dict[str, State]:
        states = {name: getattr(self, name).record.state for name in ("guard", "error_size", "calibration")}
        return states | {"coherence": self.guard.coherence.state}

    def kept_rows(self) -> dict[str, Tensor]:
        """Examples of what ``learn`` needs of a window: the offers and the uncalibrated quantiles."""
        horizon, levels = len(self.blocks.of_lead), len(self.normal)
        return {
            "offers": torch.zeros(horizon, 3, self.adapters + 2),
            "quantiles": torch.zeros(horizon, levels),
        }

    def spread(self, quantiles: Tensor) -> Tensor:
        """``(..., 2)``: the deviations of the normals that match the outer deciles, below and above."""
        low, middle, high = (quantiles[..., index] for index in (self.low, self.middle, self.high))
        return torch.stack([middle - low, high - middle], -1).div_(self.normal[self.high])

    def shares(self, slot: Tensor) -> Tensor:
        """``(rows, adapters)``: their weights in these series' means, averaged over the leads."""
        if not (self.guarded and self.learns):
            return self.normal.new_full((len(slot), self.adapters), 1 / max(self.adapters, 1))
        weights = self.guard.record.fit(slot)[:, :, MEAN, : self.adapters]
        return (weights * (self.blocks.lengths / self.blocks.ends[-1])[:, None]).sum(1)

    def combine(
        self, slot: Tensor, base: Tensor, proposals: Sequence[Proposal]
    ) -> tuple[Correction, dict[str, Tensor]]:
        """From the base's sorted quantiles and the proposals. Where one is not finite, the base stands."""
        count, means = self.adapters, _limited(torch.stack([proposal.mean for proposal in proposals], 2))
        centre = self._centre(base)
        if not self.learns:
            moves = list(means.split(1, 2))
            for index, proposal in enumerate(proposals):
                if proposal.quantiles is not None:
                    shift, shape = self._apart(proposal.quantiles, centre, base - centre)
                    moves[index] = shift + shape - (base - centre)
            return Correction(means.mean(2), reduce(torch.add, moves) / count, self.shares(slot)), {}

        recent = self._by_lead(self.error_size.record.fit(slot))[..., None] * self.normal
        own = base - centre
        if self.calibrated:  # a base that gives no interval borrows that of its recent errors
            own = own.where((base[..., -1] > base[..., 0]).any(1)[:, None, None], recent)
        shapes, offers = {RECENT: recent, BASE: own}, base.new_zeros(*base.shape[:2], 3, count + 2)
        offers[..., :WIDTH, :count] = means[:, :, None]
        for index, proposal in enumerate(proposals):
            if proposal.quantiles is not None:
                offers[..., MEDIAN, index, None], shapes[index] = self._apart(proposal.quantiles, centre, own)
        for index, shape in shapes.items():
            offers[..., WIDTH, index] = self._width(shape)

        weights = self._by_lead(self.guard.record.fit(slot))
        shares = weights[..., :WIDTH, :count] if self.guarded else 1 / count
        shifts = (offers[..., :WIDTH, :count] * shares).sum(-1)
        quantiles = (centre + shifts[..., MEDIAN, None]).expand_as(own)
        if self.calibrated:
            for index, shape in shapes.items():
                quantiles = quantiles.addcmul(weights[..., WIDTH, index, None], shape)
            issued = self.calibration.apply(slot, quantiles)
        else:
            issued = quantiles = quantiles + own
        correction = Correction(shifts[..., MEAN], issued - base, self.shares(slot))
        return correction, {"offers": offers, "quantiles": quantiles}

    def learn(self, feedback: Feedback, rows: Tensor, kept: Mapping[str, Tensor]) -> None:
        """From windows whose ``rows`` of ``kept`` came from ``combine``. A large panel is read in parts."""
        if not len(feedback):
            return
        for state in self.states().values():
            state.own()
        with torch.inference_mode():  # a quarter less time for each of many small operations
            slots, size = feedback.slot.unique(), 1 + ERRORS_PER_PART // feedback.task.horizon
            slot, order = feedback.slot.sort(stable=True)
            for part in batches(slot, size):
                evidence = Evidence(feedback[order[part]], self.blocks, len(slots))
                self._note(evidence, rows[order[part]], kept)
            self.guard.refit(slots)
            for part in slots.split(size) if self.calibrated else ():
                self.error_size.refit(part)
                self.calibration.refit(part)

    def _note(self, evidence: Evidence, rows: Tensor, kept: Mapping[str, Tensor]) -> None:
        place = evidence.lead.add(rows.index_select(0, evidence.row), alpha=len(self.blocks.of_lead))
        offers, quantiles = (
            kept[name].flatten(0, 1).index_select(0, place) for name in ("offers", "quantiles")
        )
        miss = evidence.residual - quantiles[:, self.middle]
        self.guard.note(evidence, offers, miss, self._width(quantiles))
        self.guard.note_coherence(evidence, kept["offers"][:, :, MEAN][rows].sum(2))
        if self.calibrated:
            self.error_size.note(evidence, miss.abs())
            self.calibration.note(evidence, quantiles)

    def _apart(self, quantiles: Tensor, centre: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
        """How far proposed quantiles move the base's median, and their shape about theirs or else ``own``."""
        median = self._centre(quantiles)
        return _limited(median - centre), _limited(quantiles - median).where(median.isfinite(), own)

    def _centre(self, quantiles: Tensor) -> Tensor:
        return quantiles[..., self.middle, None]

    def _width(self, quantiles: Tensor) -> Tensor:
        return (quantiles[..., self.high] - quantiles[..., self.low]).div_(2 * self.normal[self.high])

    def _by_lead(self, by_block: Tensor) -> Tensor:
        return by_block.index_select(1, self.blocks.of_lead)


def _limited(values: Tensor) -> Tensor:
    return values.nan_to_num(0.0, 0.0, 0.0).clamp_(-ERROR_LIMIT, ERROR_LIMIT)
