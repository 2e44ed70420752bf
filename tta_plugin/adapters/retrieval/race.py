"""RACE (Shi et al. 2026): the consensus of the base's errors on similar past windows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...arrays import first_in_stride
from ...state import State
from ..deciles import at_levels
from ..protocol import Proposal, require_positive
from ..windows import Feedback, Task, Windows
from . import race_gate
from .library import Retriever, blocks, empty_library, held
from .race_evidence import Neighbours, consensus, screen
from .race_gate import Gate
from .race_keys import key_parts, keys_of, residual_unit

ROWS_PER_BATCH = 1024
RECORD_HALF_LIFE = 256.0
DOUBT = 16.0
"""In independent windows: the memory of its own record, and how many it takes to be half believed."""
CLEAR_GAIN = 0.005
"""With this gain on that record, the guard need not wait for a gain on its own."""


@dataclass(frozen=True, kw_only=True)
class RACE(Retriever):
    """Retrieves past residuals, aligns their scale, drops the outlying ones, and adds their mean.

    Parameters
    ----------
    gate
        Whether a classifier, trained as evidence arrives, accepts or rejects each correction; or a trained
        ``Gate``, which stays as it is. With ``False`` this is RACE-TF.
    neighbours
        How many are retrieved. ``None`` is the control that takes the mean of all residuals.
    screen
        In robust deviations: how far a neighbour may lie from the others. ``None`` keeps all.
    forecast_in_key
        If false, neighbours are found by the context alone.
    clip_ratio
        Limits the ratio of a query's scale to a neighbour's; the paper uses 4. Units then matter.
    least_evidence
        The matured windows from which the gate is trained. Until then every correction is accepted.
    """

    warmup_points = 2**22

    gate: bool | Gate = True
    neighbours: int | None = 60
    screen: float | None = 3.0
    forecast_in_key: bool = True
    clip_ratio: float | None = None
    least_evidence: int = 500

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "neighbours", "screen", "clip_ratio", "least_evidence")
        if not isinstance(self.gate, bool | Gate):
            raise ValueError(
                f"gate must be True, False or a Gate, as from Gate.load(path), not {self.gate!r}."
            )
        if self.gate and self.neighbours is None:
            raise ValueError("The gate reads the neighbours: pass gate=False with neighbours=None.")

    def start(self, task: Task) -> State:
        library = empty_library(key=self._key_parts(task)[-1].stop, residual=task.horizon, log_size=1)
        gate = race_gate.start(self.gate) if self.gate else {}
        return State(library | gate | ({"record": torch.zeros(3)} if task.warms_up else {}))

    def describe(self, task: Task) -> str:
        return "RACE" if self.gate else "RACE-TF"

    def period(self, windows: Windows) -> int:
        return max(8, windows.task.horizon // 2)

    def earned(self, state: State) -> Tensor | float:
        if "record" not in state:
            return 0.0
        gained, base_error, windows = state["record"]
        believed_gain = gained / base_error.clamp(min=1e-6) * windows / (windows + DOUBT)
        return (believed_gain / CLEAR_GAIN).clamp(0, 1)

    def propose(self, state: State, windows: Windows) -> Proposal:
        if not len(held(state, "library", "key")):
            return Proposal(windows.frozen)
        gate = race_gate.current(state) if self.gate else None
        with_quantiles = windows.task.warms_up and self.neighbours is not None
        corrections = []
        deciles = []
        for start in range(0, len(windows), ROWS_PER_BATCH):
            found = self.evidence(state, windows[start : start + ROWS_PER_BATCH])
            accepted = torch.ones_like(found.kept[:, 0]) if gate is None else gate.accepts(found.features())
            corrections.append(found.correction * accepted[:, None])
            if with_quantiles:
                deciles.append(found.deciles().where(accepted[:, None, None], torch.nan))
        mean = windows.frozen + torch.cat(corrections)
        if not with_quantiles:
            return Proposal(mean)
        return Proposal(mean, windows.frozen[..., None] + at_levels(torch.cat(deciles), windows.task.levels))

    def learn(self, state: State, feedback: Feedback) -> None:
        """Add the matured windows, at most eight to a horizon, and note what their corrections gained."""
        task = feedback.task
        roomy = task.warms_up and state["library.added"] < self.capacity // 8
        spaced = first_in_stride(feedback.cutoff, feedback.gap, 1 if roomy else max(1, task.horizon // 8))
        for rows in (feedback.matured & spaced & feedback.informative).nonzero()[:, 0].split(ROWS_PER_BATCH):
            if not len(rows):
                return
            batch = feedback[rows]
            if task.warms_up:  # these may span years, and the time rule keeps each from its own future
                self._add_records(state, batch)
                self._judge(state, batch)
            else:
                self._judge(state, batch)
                self._add_records(state, batch)
        if self.gate is True:
            race_gate.train_if_due(state, self.least_evidence, task)

    def evidence(self, state: State, windows: Windows) -> Neighbours:
        """The windows' neighbours, and the correction that they agree on."""
        context, keys, size = windows.precomputed(self._describe)
        unit = residual_unit(windows, size)
        if self.neighbours is None:
            distance = keys.new_zeros(len(keys), 1)
            found = windows.slot.new_zeros(len(keys), 1)
            aligned = self._mean_residual(state, windows)[:, None]
        else:
            distance, found = self._nearest(state, windows, keys, self.neighbours)
            aligned = state["library.residual"][found].where(distance.isfinite()[..., None], torch.nan)
            if self.clip_ratio is not None:
                ratio = (_log_size(unit, windows)[:, None] - state["library.log_size"][found]).exp()
                aligned = aligned * ratio.clamp(1 / self.clip_ratio, self.clip_ratio) / ratio
        aligned = aligned * (unit / size)[..., None]
        kept = distance.isfinite() if self.screen is None else screen(aligned, self.screen)
        zero = windows.zero[:, None]
        shapes = (windows.frozen - zero) / size, (context - zero) / size
        return Neighbours(found, distance, aligned, kept, consensus(aligned, kept), size, *shapes)

    def _nearest(self, state: State, windows: Windows, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Each key finds an equal share of the neighbours. A record that several find counts as often."""
        parts = self._key_parts(windows.task)[-count:]
        distances = []
        records = []
        for place, part in enumerate(parts):
            distance, found = self.search(state, windows, keys, (count + place) // len(parts), part)
            distances.append(distance.where(keys[:, part].any(1, keepdim=True), torch.inf))
            records.append(found)
        distance, order = torch.cat(distances, 1).sort(stable=True)
        return distance, torch.cat(records, 1).gather(1, order)

    def _add_records(self, state: State, batch: Feedback) -> None:
        _, keys, size = batch.precomputed(self._describe)
        unit = residual_unit(batch, size)
        kept = keys.any(1)
        residual = (batch.residual / unit).where(batch.revealed, torch.nan)
        self.add(
            state, batch[kept], key=keys[kept], residual=residual[kept], log_size=_log_size(unit, batch)[kept]
        )

    def _judge(self, state: State, batch: Feedback) -> None:
        """Note what the correction would have gained on these windows, for the gate and for ``earned``."""
        if not len(held(state, "library", "key")) or not (self.gate is True or "record" in state):
            return
        found = self.evidence(state, batch)
        if self.gate is True:
            race_gate.note(state, batch, found, self.capacity)
        if "record" in state:
            unit = residual_unit(batch, found.size)
            before = (batch.residual / unit).abs().mean(1)
            after = (batch.errors(batch.frozen + found.correction / 2) / unit).abs().mean(1)
            worth = batch.worth * found.kept.any(1)
            sums = torch.stack([before - after, before, torch.ones_like(before)], 1)
            sums[:, :2] /= (torch.maximum(before, after)[:, None] / 3).clamp(min=1)  # no window decides alone
            fading = 0.5 ** ((worth.sum() - worth.cumsum(0)) / RECORD_HALF_LIFE)
            state["record"] = (
                state["record"] * 0.5 ** (worth.sum() / RECORD_HALF_LIFE) + (worth * fading) @ sums
            )

    def _key_parts(self, task: Task) -> list[slice]:
        return key_parts(task, min(task.context_length, self.key_length), self.forecast_in_key)

    def _describe(self, windows: Windows) -> tuple[Tensor, Tensor, Tensor]:
        """The context, the keys, and ``(rows, 1)``: the raw context's mean magnitude, in scaled units."""
        context = windows.context(min(windows.task.context_length, self.key_length))
        size = (
            (context - windows.zero[:, None]).abs().nanmean(1, keepdim=True).nan_to_num(1.0).clamp(min=1e-3)
        )
        return context, keys_of(windows, context, self.forecast_in_key), size

    def _mean_residual(self, state: State, windows: Windows) -> Tensor:
        residuals = held(state, "library", "residual")
        legal = self.legal(state, windows)
        sums = residuals.new_zeros(2, len(windows), residuals.shape[1])
        for query, record in blocks(windows.slot, residuals):
            part = residuals[record]
            sums[:, query[:, 0]] += legal(query, record).float() @ torch.stack(
                [part.nan_to_num(), ~part.isnan()]
            )
        return sums[0] / sums[1]


def _log_size(size: Tensor, windows: Windows) -> Tensor:
    return (size * windows.scale[:, None]).log().float()
