"""From the experts' proposals to one correction. Values are scaled, and measured from the frozen mean."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce

import torch
from torch import Tensor

from ..adapters import Adapter, Feedback, Proposal, Windows
from ..adapters.windows import ERROR_LIMIT
from ..arrays import DECILES, batches
from ..config import Settings
from ..state import State
from . import confidence, trust
from .calibration import Calibration
from .chain import Correction, FrozenForecast, Status, bound, denormalise, quantiles_of
from .dependence import Dependence
from .error_size import ErrorSize
from .guard import BASE, MEAN, MEDIAN, RECENT, WIDTH, WIDTH_SOURCES, Guard
from .record import Blocks, Evidence

ERRORS_PER_PART = 2**18
LARGEST_CORRECTION = 3.0
"""A forecast moves by at most the range of the series' latest values plus this many of the base's errors."""
UNUSUAL = 3.0
LEEWAY = 0.2
"""The median moves by at most so many of its usual shifts and errors: the record vouches for no more.

Experts with a head start may move it further, as they must on a holiday.
"""
POINT_BASE_CALIBRATION = 0.6
"""The least share of the calibration for a base that has no quantiles of its own to spoil."""

Step = Callable[[FrozenForecast, Correction], Correction]


class Combiner:
    """Weighs means, medians, and the shapes of quantiles about their medians, each on its own.

    The experts are the adapters and, if there are several ``bases``, each of those.
    """

    def __init__(
        self,
        blocks: Blocks,
        levels: tuple[float, ...],
        adapters: Mapping[str, Adapter],
        bases: Sequence[str],
        guard: bool,
        calibrate: bool,
    ) -> None:
        if shared := set(adapters) & set(bases):
            raise ValueError(f"A base and an adapter are both named {shared.pop()!r}: rename the base.")
        self.experts = (*adapters, *bases)
        self.adapters = tuple(adapters.values())
        head_starts = {name: each.head_start for name, each in adapters.items()}
        self.guarded = guard
        self.calibrated = calibrate
        self.learns = bool(self.experts) and (guard or calibrate)
        self.blocks = blocks
        device = blocks.ends.device
        self.guard = Guard(self.blocks, head_starts, bases)
        self.trust = trust.Trust(blocks)
        self.error_size = ErrorSize(self.blocks)
        self.calibration = Calibration(self.blocks, levels)
        self.dependence = Dependence(blocks, levels)
        self.judged = [levels.index(level) for level in trust.JUDGED_LEVELS]
        self.deciles = [levels.index(level) for level in DECILES]
        self.low, self.middle, self.high = self.judged
        self.nearest_decile = torch.arange(len(levels), device=device).clamp(self.low, self.high)
        self.normal = torch.special.ndtri(torch.tensor(levels, device=device))

    def components(self) -> dict[str, State]:
        return {
            "guard": self.guard.record,
            "coherence": self.guard.coherence,
            "trust": self.trust.record,
            "error_size": self.error_size.record,
            "calibration": self.calibration.record,
            "dependence": self.dependence.record,
        }

    def noted_rows(self) -> dict[str, Tensor]:
        """Examples of what ``learn`` needs of a window."""
        horizon = len(self.blocks.of_lead)
        judged = torch.zeros(horizon, len(self.judged))
        return {
            "offers": torch.zeros(horizon, 3, len(self.guard.sources)),
            "quantiles": torch.zeros(horizon, len(self.normal)),  # as weighed, before calibration
            "mean": torch.zeros(horizon),  # as weighed
            "base": judged,
            "calibrated": judged,  # in full
            "final": judged,  # calibrated as far as that is trusted, before anything is held back
        }

    def shares(self, slot: Tensor, applies: Tensor) -> Tensor:
        """``(rows, experts)``: their weights in these series' means, averaged over the leads.

        An expert has none where it does not apply: ``applies`` broadcasts to ``(rows, horizon, experts)``.
        """
        count = len(self.experts)
        weights = self.normal.new_full((len(slot), len(self.blocks), count), 1 / max(count, 1))
        if self.guarded and self.learns:
            weights = self.guard.record.fit(slot)[:, :, MEAN, :count]
            weights = weights * self.trust.shares(slot)[:, trust.MEAN, None, None]
        return (self._by_lead(weights) * applies)[:, self.blocks.lead_time :].mean(1)

    def weigh(self, frozen: FrozenForecast, named: Mapping[str, Proposal]) -> Correction:
        """Where a proposal is not finite, the base stands. With no experts, this is the base's forecast."""
        if not self.experts:
            return Correction(frozen.base.mean, quantiles_of(frozen.base), frozen.status)
        proposals = [named[name] for name in self.experts]
        slot = frozen.windows.slot
        base = frozen.offsets
        count = len(proposals)
        means = torch.stack([proposal.mean for proposal in proposals], 2)
        shares = self.shares(slot, applies=~means.isnan())
        means = _limited(means)
        centre = self._centre(base)
        if not self.learns:
            moves = list(means.split(1, 2))
            for index, proposal in enumerate(proposals):
                if proposal.quantiles is not None:
                    shift, shape = self._apart(proposal.quantiles, centre, base - centre)
                    moves[index] = shift + shape - (base - centre)
            quantiles = reduce(torch.add, moves) / count
            return Correction(means.mean(2), quantiles, frozen.status, shares, parts=means / count)

        error_size = self._by_lead(self.error_size.record.fit(slot))
        recent = error_size[..., None] * self.normal
        own = base - centre
        if self.calibrated:  # a base that gives no interval borrows that of its recent errors
            own = own.where(_has_interval(base), recent)
        shapes = {RECENT: recent, BASE: own}
        offers = base.new_zeros(*base.shape[:2], 3, len(self.guard.sources))
        offers[..., :WIDTH, :count] = means[:, :, None]
        for index, proposal in enumerate(proposals):
            if proposal.quantiles is not None:
                offers[..., MEDIAN, index, None], shapes[index] = self._apart(proposal.quantiles, centre, own)
        for index, shape in shapes.items():
            offers[..., WIDTH, index] = self._width(shape)

        weights = self._by_lead(self.guard.record.fit(slot))
        if self.guarded and len(shapes) > len(WIDTH_SOURCES):
            weights = confidence.tilted(weights, self._odds(frozen, offers, shapes.keys() - {BASE, RECENT}))
        of_experts = weights[..., :WIDTH, :count] if self.guarded else 1 / count
        parts = offers[..., :WIDTH, :count] * of_experts
        shifts = parts.sum(-1)
        vouched = (parts[..., MEDIAN, :] * (self.guard.head_starts[:count] > 0)).sum(-1, keepdim=True).abs()
        quantiles = (centre + shifts[..., MEDIAN, None]).expand_as(own)
        if self.calibrated:
            for index, shape in shapes.items():
                quantiles = quantiles.addcmul(weights[..., WIDTH, index, None], shape)
        else:
            quantiles = quantiles + own
        judged = quantiles[..., self.judged]
        notes = {"offers": offers, "quantiles": quantiles, "mean": shifts[..., MEAN], "calibrated": judged}
        notes |= {"base": (centre + own)[..., self.judged], "final": judged}
        borrowed = centre + own - base
        return Correction(
            shifts[..., MEAN],
            quantiles - base,
            frozen.status,
            shares,
            notes,
            borrowed,
            vouched,
            parts[..., MEAN, :],
        )

    def calibrate(self, frozen: FrozenForecast, change: Correction) -> Correction:
        """Move the quantiles towards their nominal coverage, as far as doing so has lowered the loss."""
        slot = frozen.windows.slot
        mixed = change.notes["quantiles"]
        calibrated = self.calibration.apply(slot, mixed)
        share = self.trust.shares(slot)[:, trust.CALIBRATION, None, None]
        share = share.where(_has_interval(frozen.offsets), share.clamp(min=POINT_BASE_CALIBRATION))
        # The loss says little about the tails, so their reach beyond the deciles is calibrated in full.
        final = calibrated - (1 - share) * (calibrated - mixed).index_select(2, self.nearest_decile)
        notes = change.notes | {"calibrated": calibrated[..., self.judged], "final": final[..., self.judged]}
        return replace(change, quantiles=final - frozen.offsets, notes=notes)

    def hold_back(self, frozen: FrozenForecast, change: Correction) -> Correction:
        """Issue as much as the series' own record supports, and no more than it has lately moved."""
        slot = frozen.windows.slot
        shares = self.trust.shares(slot)
        raw = torch.stack([self.trust.recent_error(slot), frozen.limits.movement])
        error, movement = (raw / frozen.windows.scale).float().nan_to_num_(0.0, 0.0)
        largest = (movement + LARGEST_CORRECTION * error)[:, None]
        mean = (change.mean * shares[:, trust.MEAN, None]).clamp_(-largest, largest)

        moves = (change.quantiles - change.borrowed).mul_(shares[:, trust.QUANTILES, None, None])
        shift = self._centre(moves)
        usual = (self.trust.usual_shift(slot) / frozen.windows.scale).float().nan_to_num_(0.0)
        allowed = (UNUSUAL * usual + LEEWAY * error)[:, None, None] + change.vouched
        moves = moves - shift + shift.clamp(-allowed, allowed)
        quantiles = moves.clamp_(-largest[..., None], largest[..., None]).add_(change.borrowed)
        losing = (change.status == Status.ADAPTED) & (shares[:, trust.MEAN] == 0)
        status = change.status.masked_fill(losing, Status.LOSING)
        return replace(change, mean=mean, quantiles=quantiles, status=status)

    def error_variance(self, windows: Windows) -> Tensor:
        """``(rows,)``: the base's mean squared error on record, in raw units."""
        squares = self.guard.typical_error(windows.slot).square() * self.blocks.lengths
        return squares.sum(1) / self.blocks.prediction_length * windows.scale.square()

    def start_afresh(self, slots: Tensor) -> None:
        """After a break, these series are on probation again, and their intervals follow the new errors."""
        if len(slots):
            for record in (self.trust.record, self.error_size.record, self.calibration.record):
                record.clear(slots)

    def forget(self, slots: Tensor) -> None:
        """These series' corrections start from another base now, so their own records no longer hold."""
        self.start_afresh(slots)
        self.guard.record.clear(slots)

    def without_bases(self, offers: Tensor, admitted: Tensor) -> Tensor:
        """Noted ``offers``, as if each base had proposed only where ``admitted``, by row and lead."""
        bases = slice(len(self.adapters), len(self.experts))
        absent = torch.zeros_like(offers[..., :1])
        absent[:, :, WIDTH, 0] = offers[:, :, WIDTH, BASE]
        offers = offers.clone()
        offers[..., bases] = offers[..., bases].where(admitted[:, :, None], absent)
        return offers

    def learn(
        self, feedback: Feedback, rows: Tensor, notes: Mapping[str, Tensor], earned: Sequence[Tensor | float]
    ) -> None:
        """From windows with these ``rows`` of the ``notes``. A large panel is read in parts.

        ``earned`` has each expert's ``Adapter.earned``.
        """
        with torch.inference_mode():  # a quarter less time for each of many small operations
            slots = feedback.slot.unique()
            size = 1 + ERRORS_PER_PART // feedback.task.horizon
            slot, order = feedback.slot.sort(stable=True)
            for part in batches(slot, size):
                evidence = Evidence(feedback[order[part]], self.blocks, len(slots))
                self._note(evidence, rows[order[part]], notes)
                self.dependence.note(evidence, notes["quantiles"][rows[order[part]]])
            self.guard.refit(slots, earned)
            self.trust.refit(slots)
            for part in slots.split(size) if self.calibrated else ():
                self.error_size.refit(part)
                self.calibration.refit(part)

    def _note(self, evidence: Evidence, rows: Tensor, notes: Mapping[str, Tensor]) -> None:
        place = evidence.lead.add(rows.index_select(0, evidence.row), alpha=len(self.blocks.of_lead))
        offers, quantiles, mean, base, calibrated, final = (
            notes[name].flatten(0, 1).index_select(0, place)
            for name in ("offers", "quantiles", "mean", "base", "calibrated", "final")
        )
        mixed = quantiles[:, self.judged]
        self.trust.note(evidence, mean, (base, final), (mixed, calibrated))
        self.guard.note(evidence, offers, quantiles[:, self.deciles])
        self.guard.note_coherence(evidence, notes["offers"][:, :, MEAN][rows].sum(2))
        if self.calibrated:
            self.error_size.note(evidence, (evidence.residual - quantiles[:, self.middle]).abs())
            self.calibration.note(evidence, quantiles)

    def _odds(self, frozen: FrozenForecast, offers: Tensor, with_quantiles: Iterable[int]) -> Tensor:
        """``(rows, horizon, sources)``: the factors on their odds at each step."""
        factors = torch.ones_like(offers[:, :, WIDTH])
        base_width = self._width(frozen.offsets)
        for index in with_quantiles:
            reads_holidays = index < len(self.adapters) and self.adapters[index].reads_covariates
            width = offers[..., WIDTH, index]
            factors[..., index] = confidence.odds(frozen.windows, base_width, width, reads_holidays)
        return factors

    def _apart(self, quantiles: Tensor, centre: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
        """How far proposed quantiles move the base's median, and their shape about theirs or else ``own``."""
        median = self._centre(quantiles)
        has_shape = median.isfinite() & _has_interval(quantiles)
        return _limited(median - centre), _limited(quantiles - median).where(has_shape, own)

    def _centre(self, quantiles: Tensor) -> Tensor:
        return quantiles[..., self.middle, None]

    def _width(self, quantiles: Tensor) -> Tensor:
        return (quantiles[..., self.high] - quantiles[..., self.low]).div_(2 * self.normal[self.high])

    def _by_lead(self, by_block: Tensor) -> Tensor:
        return by_block.index_select(1, self.blocks.of_lead)


def after_the_guard(combiner: Combiner, settings: Settings) -> list[Step]:
    """The steps from the weighed correction to the forecast that is issued."""
    if not combiner.experts:
        return []
    steps: list[Step] = [combiner.calibrate] if settings.calibrate else []
    steps += [combiner.hold_back] if settings.guard else []
    return [*steps, denormalise, partial(bound, settings)]


def _has_interval(quantiles: Tensor) -> Tensor:
    """``(rows, 1, 1)``"""
    return (quantiles[..., -1] > quantiles[..., 0]).any(1)[:, None, None]


def _limited(values: Tensor) -> Tensor:
    return values.nan_to_num(0.0, 0.0, 0.0).clamp_(-ERROR_LIMIT, ERROR_LIMIT)
