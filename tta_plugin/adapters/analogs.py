"""Analog forecasts: what followed the most similar moments of the series' own past."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from ..state import State
from .features import average, boxes, by_season
from .protocol import Adapter, Proposal, require_positive
from .windows import ERROR_LIMIT, Feedback, Task, Windows


@dataclass(frozen=True, kw_only=True)
class Analogs(Adapter):
    """Averages the continuations of earlier moments at the same phase of the season, weighed by likeness.

    It learns nothing and reads the history afresh for each forecast. The scatter of the continuations
    gives its quantiles.

    Parameters
    ----------
    seasons
        How many seasons back it searches.
    neighbours
        How many continuations it averages.
    sharpness
        A moment's weight is its mean squared distance to the power of minus this.
    """

    seasons: int = 700
    neighbours: int = 32
    sharpness: float = 2.5

    def __post_init__(self) -> None:
        require_positive(self, "seasons", "neighbours", "sharpness")

    def start(self, task: Task) -> State:
        return State()

    def learn(self, state: State, feedback: Feedback) -> None:
        """There is nothing to learn."""

    def period(self, windows: Windows) -> int:
        return 512

    def propose(self, state: State, windows: Windows) -> Proposal:
        found = windows.frozen.new_full((3, *windows.frozen.shape), torch.nan)
        for season, rows in by_season(
            windows, windows.available(self.seasons * windows.task.season) + 8 * windows.task.horizon
        ):
            found[:, rows] = self._forecast(windows[rows], season)
        mean, median, deviation = found
        normal = torch.special.ndtri(mean.new_tensor(windows.task.levels)) * (torch.pi / 2) ** 0.5
        return Proposal(mean, median[..., None] + deviation[..., None] * normal)

    def _forecast(self, windows: Windows, season: int) -> Tensor:
        """``(3, rows, horizon)``: the mean, the median and the mean deviation; NaN with no analog."""
        horizon, device, span = windows.task.horizon, windows.slot.device, max(3 * season, 48)
        nearest = -(-horizon // season)  # a later moment's continuation has not happened yet
        count = min(self.seasons + nearest, (windows.available(2**40) - span // 2) // season)
        if count < nearest:
            return windows.frozen.new_full((), torch.nan)
        past = windows.past(span + count * season).clamp_(-ERROR_LIMIT, ERROR_LIMIT)

        # A key is the run-up to a moment, in ever coarser averages, with most of its level taken out.
        edges = [0]
        while edges[-1] < span:
            edges.append(min(span, max(edges[-1] + 1, int(edges[-1] * 1.35))))
        keys = average(past.unfold(1, span, season), boxes(tuple(pairwise(edges)), span, device))
        level = keys.nanmean(2, keepdim=True)
        size = (keys - level).abs().nanmean(2, keepdim=True) + 0.05
        keys = keys - 0.85 * level
        distance = (keys[:, : count - nearest + 1] - keys[:, -1:]).square().nanmean(2)
        age = torch.arange(count, nearest - 1, -1, device=device)
        score = (
            -self.sharpness * ((distance + 1e-4).log() + 0.3 * (age % windows.task.cycle > 0))
            - 0.25 * age.log()
        )
        usable = ~score.isnan() & (age * season + span // 2 <= windows.length[:, None])
        score = torch.nn.functional.pad(score.where(usable, -torch.inf), (0, 1), value=-torch.inf)
        score, chosen = score.topk(min(self.neighbours + 1, score.shape[1]))
        # Measured from the first moment left out, weights fade to zero, so that a near tie flips nothing.
        weight = (score - score[:, :1]).exp()
        weight, chosen = (weight - weight[:, -1:])[:, :-1, None], chosen[:, :-1].clamp(max=count - nearest)

        row = torch.arange(len(windows), device=device)[:, None]
        paths = past[:, span:].unfold(1, horizon, season)[row, chosen] - level[row, chosen]
        paths *= (size[:, -1:] / size[row, chosen]).sqrt().clamp(0.5, 2)
        weight = weight * ~paths.isnan()
        weight, paths = weight / weight.sum(1, keepdim=True), paths.nan_to_num_()
        mean = (weight * paths).sum(1, keepdim=True)
        miss = (paths - mean).abs_()
        deviation = (weight * miss).sum(1, keepdim=True)
        weight /= miss.add_(0.3 * deviation + 1e-4)  # one reweighted step towards the median
        median = (weight * paths).sum(1, keepdim=True) / weight.sum(1, keepdim=True)
        return torch.stack([mean + level[:, -1:], median + level[:, -1:], deviation])[:, :, 0]
