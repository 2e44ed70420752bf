"""RACE (Shi et al. 2026): the consensus of the base's errors on similar past windows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...arrays import first_in_stride
from ...state import State
from ..protocol import Proposal, require_positive
from ..windows import Feedback, Task, Windows
from . import race_gate
from .library import Retriever, blocks, empty_library, held, unit_keys
from .race_evidence import Neighbours, consensus, screen
from .race_gate import Gate

ROWS_PER_BATCH = 1024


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
        key = min(task.context_length, self.key_length) + task.horizon * self.forecast_in_key
        gate = race_gate.start(self.gate) if self.gate else {}
        return State(empty_library(key=key, residual=task.horizon, log_size=1) | gate)

    def describe(self, task: Task) -> str:
        return "RACE" if self.gate else "RACE-TF"

    def period(self, windows: Windows) -> int:
        return max(8, windows.task.horizon // 2)

    def propose(self, state: State, windows: Windows) -> Proposal:
        if not len(held(state, "library", "key")):
            return Proposal(windows.frozen)
        gate = race_gate.current(state) if self.gate else None
        corrections = []
        for start in range(0, len(windows), ROWS_PER_BATCH):
            found = self.evidence(state, windows[start : start + ROWS_PER_BATCH])
            accepted = True if gate is None else gate.accepts(found.features())[:, None]
            corrections.append(found.correction * accepted)
        return Proposal(windows.frozen + torch.cat(corrections))

    def learn(self, state: State, feedback: Feedback) -> None:
        """Add the matured windows, at most eight to a horizon, after noting them for the gate."""
        spaced = first_in_stride(feedback.cutoff, feedback.gap, max(1, feedback.task.horizon // 8))
        for rows in (feedback.matured & spaced & feedback.informative).nonzero()[:, 0].split(ROWS_PER_BATCH):
            if not len(rows):
                return
            batch = feedback[rows]
            if self.gate is True and len(held(state, "library", "key")):
                race_gate.note(state, batch, self.evidence(state, batch), self.capacity)
            _, keys, size = batch.precomputed(self._describe)
            kept = keys.any(1)
            self.add(
                state,
                batch[kept],
                key=keys[kept],
                residual=(batch.residual / size).where(batch.revealed, torch.nan)[kept],
                log_size=_log_size(size, batch)[kept],
            )
        if self.gate is True:
            race_gate.train_if_due(state, self.least_evidence, feedback.task)

    def evidence(self, state: State, windows: Windows) -> Neighbours:
        """The windows' neighbours, and the correction that they agree on."""
        context, keys, size = windows.precomputed(self._describe)
        if self.neighbours is None:
            distance = keys.new_zeros(len(keys), 1)
            found = windows.slot.new_zeros(len(keys), 1)
            aligned = self._mean_residual(state, windows)[:, None]
        else:
            distance, found = self.search(state, windows, keys, self.neighbours)
            distance = distance.where(keys.any(1, keepdim=True), torch.inf)
            aligned = state["library.residual"][found].where(distance.isfinite()[..., None], torch.nan)
            if self.clip_ratio is not None:
                ratio = (_log_size(size, windows)[:, None] - state["library.log_size"][found]).exp()
                aligned = aligned * ratio.clamp(1 / self.clip_ratio, self.clip_ratio) / ratio
        kept = distance.isfinite() if self.screen is None else screen(aligned, self.screen)
        zero = windows.zero[:, None]
        shapes = (windows.frozen - zero) / size, (context - zero) / size
        return Neighbours(found, distance, aligned, kept, consensus(aligned, kept), size, *shapes)

    def _describe(self, windows: Windows) -> tuple[Tensor, Tensor, Tensor]:
        """The context, the key, and ``(rows, 1)``: the mean magnitude of the raw context, in scaled units."""
        context = windows.context(min(windows.task.context_length, self.key_length))
        size = (
            (context - windows.zero[:, None]).abs().nanmean(1, keepdim=True).nan_to_num(1.0).clamp(min=1e-3)
        )
        return context, unit_keys(context, windows.frozen if self.forecast_in_key else None), size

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
