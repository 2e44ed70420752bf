"""Analog forecasts: what followed the most similar moments of the series' own past."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from ...arrays import known_mean
from ...state import State
from ..protocol import Adapter, Proposal, require_positive
from ..windows import ERROR_LIMIT, Task, Windows
from .features import average, boxes, by_season

RUN_UP_SEASONS = 3
OFF_CYCLE_PENALTY = 1.5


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

    learns_from_errors = False
    reads_group = False

    seasons: int = 700
    neighbours: int = 32
    sharpness: float = 2.5

    def __post_init__(self) -> None:
        require_positive(self, "seasons", "neighbours", "sharpness")

    def start(self, task: Task) -> State:
        return State()

    def period(self, windows: Windows) -> int:
        return 512

    def propose(self, state: State, windows: Windows) -> Proposal:
        return Proposal(*windows.precomputed(self._mean_and_quantiles))

    def _mean_and_quantiles(self, windows: Windows) -> tuple[Tensor, Tensor]:
        found = windows.frozen.new_full((3, *windows.frozen.shape), torch.nan)
        for season, delay, rows in by_season(
            windows, windows.available(self.seasons * windows.task.season) + 8 * windows.task.horizon
        ):
            latest = windows[rows].earlier(delay) if delay else windows[rows]
            found[:, rows] = self._forecast(latest, season, windows.task.horizon + delay)[..., delay:]
        mean, median, deviation = found
        normal = torch.special.ndtri(mean.new_tensor(windows.task.levels)) * (torch.pi / 2) ** 0.5
        return mean, median[..., None].addcmul(deviation[..., None], normal)

    def _forecast(self, windows: Windows, season: int, horizon: int) -> Tensor:
        """``(3, rows, horizon)``: the mean, the median and the mean deviation; NaN with no analog."""
        span = max(RUN_UP_SEASONS * season, 48)
        nearest = -(-horizon // season)  # a later moment's continuation has not happened yet
        oldest = min(self.seasons + nearest, (int(windows.length.max()) - span // 2) // season)
        if oldest < nearest:
            return windows.frozen.new_full((horizon,), torch.nan)
        past = windows.past(span + oldest * season).clamp_(-ERROR_LIMIT, ERROR_LIMIT)
        means, emphasis = _box_means(past, span, season)
        level = known_mean(means, 1)
        keys = means.sub(level, alpha=0.85).mul_(emphasis)
        age = torch.arange(oldest, nearest - 1, -1, device=past.device)
        distance = known_mean((keys[..., : len(age)] - keys[..., -1:]).square_(), 1)[:, 0]
        distance.masked_fill_(age * season + span // 2 > windows.length[:, None], torch.nan)
        weight, chosen = self._choose(distance, age, windows.task.cycle)

        # Each path is a moment's own value and what followed, moved and stretched to the present.
        moments = torch.nn.functional.pad(chosen, (0, 1), value=oldest)[:, None]
        level = level.gather(2, moments)
        size = known_mean(means.take_along_dim(moments, 2).sub_(level).abs_(), 1).mT + 0.05
        row = torch.arange(len(windows), device=past.device)[:, None]
        paths = past[:, span - 1 :].unfold(1, 1 + horizon, season)[row, chosen].sub_(level.mT[:, :-1])
        paths *= (size[:, -1:] / size[:, :-1]).sqrt_().clamp_(0.5, 2)
        return _summarise(paths, weight, now=past[:, -1:] - level[..., -1], level=level[..., -1])

    def _choose(self, distance: Tensor, age: Tensor, cycle: int) -> tuple[Tensor, Tensor]:
        """The weights and positions of the best moments. Recent ones, and the same weekday, are preferred."""
        score = (
            -self.sharpness * (distance + 1e-4).log() - OFF_CYCLE_PENALTY * (age % cycle > 0) - age.log() / 4
        )
        score = torch.nn.functional.pad(score.nan_to_num(-torch.inf), (0, 1), value=-torch.inf)
        score, chosen = score.topk(min(self.neighbours + 1, score.shape[1]))
        # Measured from the first moment left out, weights fade to zero, so that a near tie flips nothing.
        weight = (score - score[:, :1]).exp()
        return (weight - weight[:, -1:])[:, :-1], chosen[:, :-1].clamp(max=len(age) - 1)


def _box_means(past: Tensor, span: int, season: int) -> tuple[Tensor, Tensor]:
    """``(rows, boxes, moments)``: ever coarser averages of the run-up to each moment; and their emphasis."""
    edges = [0]
    while edges[-1] < span:
        edges.append(min(span, max(edges[-1] + 1, int(edges[-1] * 1.35))))
    weights = boxes(tuple(pairwise(edges)), span, past.device)
    run_ups = past.unfold(1, span, season)
    means = weights.T @ run_ups.contiguous().mT
    row, moment = means[:, 0].isnan().nonzero().unbind(1)
    means[row, :, moment] = average(run_ups[row, moment], weights)
    emphasis = means.new_tensor(edges[1:])[:, None] ** -0.25
    return means, emphasis / emphasis.square().mean().sqrt()


def _summarise(paths: Tensor, weight: Tensor, now: Tensor, level: Tensor) -> Tensor:
    """The weighted mean, median and mean deviation of ``(rows, neighbours, 1 + horizon)`` paths."""
    weight = weight[..., None] * paths.clamp(1, 1).nan_to_num_()
    weight /= weight.sum(1, keepdim=True)
    mean = (weight * paths.nan_to_num_()).sum(1)
    miss = paths.sub_(mean[:, None])
    # The present's departure from its analogs lasts as long as their own departures did.
    covariance = (weight * miss * miss[..., :1]).sum(1)
    lasting = (covariance[:, 1:] / (covariance[:, :1] + 1e-4)).clamp(0, 1).nan_to_num(1.0).cummin(1).values
    mean = level + mean[:, 1:] + (lasting * (now - mean[:, :1])).nan_to_num()
    weight = weight[..., 1:]
    miss = miss[..., 1:]
    distance = miss.abs()
    deviation = (weight * distance).sum(1)
    weight = weight / distance.add_(0.3 * deviation[:, None] + 1e-4)  # one reweighted step towards the median
    return torch.stack([mean, mean + (weight * miss).sum(1) / weight.sum(1), deviation])
