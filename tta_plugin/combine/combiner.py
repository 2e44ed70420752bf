"""From the experts' proposals to one correction. Values are scaled, and measured from the frozen mean."""

from collections.abc import Mapping, Sequence
from functools import reduce

import torch
from torch import Tensor

from ..adapters import Feedback, Proposal
from ..adapters.windows import ERROR_LIMIT
from ..arrays import batches
from ..backbones import Forecast
from ..state import State
from .calibration import Calibration
from .chain import FrozenForecast
from .error_size import ErrorSize
from .guard import BASE, MEAN, MEDIAN, RECENT, WIDTH, Guard
from .record import Blocks, Evidence

ERRORS_PER_PART = 2**18


class Combiner:
    """Weighs means, medians, and the shapes of quantiles about their medians, each on its own."""

    def __init__(
        self,
        horizon: int,
        levels: tuple[float, ...],
        experts: Sequence[str],
        guard: bool,
        calibrate: bool,
        device: torch.device,
    ) -> None:
        self.experts = tuple(experts)
        self.guarded = guard
        self.calibrated = calibrate
        self.learns = bool(experts) and (guard or calibrate)
        self.blocks = Blocks(horizon, device)
        self.guard = Guard(self.blocks, self.experts)
        self.error_size = ErrorSize(self.blocks)
        self.calibration = Calibration(self.blocks, levels)
        self.low, self.middle, self.high = (levels.index(level) for level in (0.1, 0.5, 0.9))
        self.normal = torch.special.ndtri(torch.tensor(levels, device=device))

    def components(self) -> dict[str, State]:
        return {
            "guard": self.guard.record,
            "coherence": self.guard.coherence,
            "error_size": self.error_size.record,
            "calibration": self.calibration.record,
        }

    def noted_rows(self) -> dict[str, Tensor]:
        """Examples of what ``learn`` needs of a window: the offers and the uncalibrated quantiles."""
        horizon = len(self.blocks.of_lead)
        return {
            "offers": torch.zeros(horizon, 3, len(self.guard.sources)),
            "quantiles": torch.zeros(horizon, len(self.normal)),
        }

    def shares(self, slot: Tensor) -> Tensor:
        """``(rows, experts)``: their weights in these series' means, averaged over the leads."""
        if not (self.guarded and self.learns):
            return self.normal.new_full((len(slot), len(self.experts)), 1 / max(len(self.experts), 1))
        weights = self.guard.record.fit(slot)[:, :, MEAN, : len(self.experts)]
        return (weights * (self.blocks.lengths / self.blocks.ends[-1])[:, None]).sum(1)

    def weigh(
        self, frozen: FrozenForecast, named: Mapping[str, Proposal]
    ) -> tuple[Forecast, Tensor | None, dict[str, Tensor]]:
        """The change to the base's forecast, the experts' shares in it, and notes for ``learn``.

        Where a proposal is not finite, the base stands. With no experts, this is the base's own forecast.
        """
        if not self.experts:
            return frozen.base, None, {}
        proposals = [named[name] for name in self.experts]
        slot = frozen.windows.slot
        base = frozen.offsets
        count = len(proposals)
        means = _limited(torch.stack([proposal.mean for proposal in proposals], 2))
        centre = self._centre(base)
        if not self.learns:
            moves = list(means.split(1, 2))
            for index, proposal in enumerate(proposals):
                if proposal.quantiles is not None:
                    shift, shape = self._apart(proposal.quantiles, centre, base - centre)
                    moves[index] = shift + shape - (base - centre)
            return Forecast(means.mean(2), reduce(torch.add, moves) / count), self.shares(slot), {}

        recent = self._by_lead(self.error_size.record.fit(slot))[..., None] * self.normal
        own = base - centre
        if self.calibrated:  # a base that gives no interval borrows that of its recent errors
            own = own.where((base[..., -1] > base[..., 0]).any(1)[:, None, None], recent)
        shapes = {RECENT: recent, BASE: own}
        offers = base.new_zeros(*base.shape[:2], 3, len(self.guard.sources))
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
        else:
            quantiles = quantiles + own
        change = Forecast(shifts[..., MEAN], quantiles - base)
        return change, self.shares(slot), {"offers": offers, "quantiles": quantiles}

    def learn(self, feedback: Feedback, rows: Tensor, kept: Mapping[str, Tensor]) -> None:
        """From windows whose ``rows`` of ``kept`` came from ``weigh``. A large panel is read in parts."""
        with torch.inference_mode():  # a quarter less time for each of many small operations
            slots = feedback.slot.unique()
            size = 1 + ERRORS_PER_PART // feedback.task.horizon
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
