"""RAF, retrieval-augmented forecasting (Tire et al.), with distances between standardised contexts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...arrays import NEVER
from ...backbones.gaps import fill_gaps
from ...notices import warn
from ...state import State
from ..protocol import Proposal, require_positive
from ..windows import Task, Windows
from .library import Retriever, empty_library, held, unit_keys

SHORTEST_KEY = 8


@dataclass(frozen=True, kw_only=True)
class RAF(Retriever):
    """Shows the base the most similar past context and what followed it, just before the present context.

    Parameters
    ----------
    neighbours
        How many segments are averaged.
    """

    learns_from_errors = False

    capacity: int = 8192
    neighbours: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "neighbours")

    def start(self, task: Task) -> State:
        length = self._length(task)
        if not length:
            warn(f"{self.describe(task)}.")
        return State(
            empty_library(key=length, segment=length + task.horizon), {"studied": torch.tensor(NEVER)}
        )

    def describe(self, task: Task) -> str:
        return "RAF" if self._length(task) else "RAF (off: the base cannot read two contexts and a horizon)"

    def study(self, state: State, series: Windows) -> None:
        """Add the segments that have ended since the last study, eight to a horizon."""
        horizon = series.task.horizon
        length = self._length(series.task)
        stride = max(1, horizon // 8)
        unread = (series.length - length - horizon + 1).minimum(series.cutoff - state["studied"][series.slot])
        counts = series.cutoff // stride - (series.cutoff - unread) // stride
        counts = counts.clamp(0, max(1, self.capacity // max(1, len(series)))) * series.usable
        if not length or not counts.any():
            return
        state["studied"][series.slot[counts > 0]] = series.cutoff[counts > 0]
        owner = torch.repeat_interleave(counts)
        back = (counts.cumsum(0) - 1)[owner] - torch.arange(len(owner), device=owner.device)
        ended = series[owner].earlier(back * stride + series.cutoff[owner] % stride)
        segments = ended.past(length + horizon)
        keys = unit_keys(segments[:, :length])
        kept = keys.any(1) & (segments[:, length:].isnan().float().mean(1) < 0.5)
        segments = _standardised(fill_gaps(segments[kept]))[0]
        self.add(state, ended.earlier(horizon)[kept], key=keys[kept], segment=segments)

    def propose(self, state: State, windows: Windows) -> Proposal:
        if not len(held(state, "library", "key")):
            return Proposal(windows.frozen)
        context = windows.context(self._length(windows.task))
        distance, found = self.search(state, windows, unit_keys(context), self.neighbours)
        legal = distance.isfinite()[..., None]
        segment = (state["library.segment"][found] * legal).sum(1) / legal.sum(1)
        query, loc, scale = _standardised(context)
        segment = loc + scale * (segment - segment[:, -1:] + fill_gaps(query)[:, :1])
        forecast = windows.forecast_from(torch.cat([segment, context], 1))
        return Proposal(forecast.where(legal[:, 0], windows.frozen))

    def _length(self, task: Task) -> int:
        """Of a context, such that a segment and the present context fit in what the base reads; else 0."""
        length = min(self.key_length, task.context_length, (task.longest_context - task.horizon) // 2)
        return length if length >= SHORTEST_KEY else 0


def _standardised(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    loc = values.nanmean(1, keepdim=True)
    scale = (values - loc).square().nanmean(1, keepdim=True).sqrt() + 1e-7
    return (values - loc) / scale, loc, scale
