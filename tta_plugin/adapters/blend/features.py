"""Features of the past for regressions that forecast each lead from a few dozen numbers."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ...arrays import VALUES_PER_BATCH, known_mean
from ..windows import ERROR_LIMIT, Windows

SEASON_HALF_LIVES = (0.1, 3.0, 20.0)
CYCLE_HALF_LIVES = (0.1, 6.0)
"""Of the profiles, in their own periods. The shortest is in effect the latest period alone."""
SEASONS_READ = 56
STEPS_READ = 4096
"""The profiles read the shorter of these, but at least two cycles."""

BY_LEAD = 14
COMMON = 24
"""How many features vary with the lead, and how many do not."""


class Features(NamedTuple):
    level: Tensor
    """``(rows, 1)``: the recent mean, from which the features and the forecast are measured."""
    volatility: Tensor
    """``(rows, 1)``: the recent mean distance from the seasonal profile."""
    by_lead: Tensor
    """``(rows, leads, BY_LEAD)``"""
    common: Tensor
    """``(rows, COMMON)``"""


def average(values: Tensor, weights: Tensor, over_rows: bool = False) -> Tensor:
    """Weighted means of the known values, for ``(n, m)`` weights whose columns sum to 1.

    ``(..., n)`` gives ``(..., m)``; with ``over_rows``, ``(..., n, k)`` gives ``(..., k, m)``.
    """

    def sums(table: Tensor) -> Tensor:
        return torch.bmm(weights.T.expand(len(table), -1, -1), table).mT if over_rows else table @ weights

    if not values.sum().isnan():
        return sums(values)
    return sums(values.nan_to_num()) / sums(values.clamp(1, 1).nan_to_num_())


@lru_cache(maxsize=256)
def boxes(spans: tuple[tuple[int, int], ...], length: int, device: torch.device) -> Tensor:
    """``(length, spans)``: the weights that average the lags ``near <= lag < far`` of each span."""
    lag = torch.arange(length - 1, -1, -1)[:, None]
    near, far = torch.tensor(spans).T
    inside = ((lag >= near.clamp(max=length - 1)) & (lag < far.maximum(near + 1))).float()
    return (inside / inside.sum(0)).to(device)


def by_season(windows: Windows, steps: int) -> Iterator[tuple[int, int, Tensor]]:
    """Each season and delay among the windows with its rows, in batches that can each read this many steps.

    A window whose actuals run late is forecast from the latest of them, and so much further ahead.
    """
    order = windows.slot.argsort(stable=True)
    kinds = (windows.season + (windows.delay << 32))[order]
    for kind in kinds.unique().tolist():
        delay, season = divmod(kind, 1 << 32)
        for rows in order[kinds == kind].split(max(1, VALUES_PER_BATCH // (steps + 8 * delay))):
            yield season, delay, rows


def seasonal_features(windows: Windows, leads: Tensor | None = None) -> Features:
    """The features for these leads, counted from 0; by default all."""
    leads = torch.arange(windows.task.horizon, device=windows.slot.device) if leads is None else leads
    order = []
    parts = []
    for season, delay, rows in by_season(windows, windows.available(STEPS_READ) + BY_LEAD * len(leads)):
        order.append(rows)
        latest = windows[rows].earlier(delay) if delay else windows[rows]
        parts.append(_features(latest, leads + delay, season))
    inverse = torch.cat(order).argsort()
    return Features(*(torch.cat(column).index_select(0, inverse) for column in zip(*parts, strict=True)))


def _features(windows: Windows, leads: Tensor, season: int) -> tuple[Tensor, ...]:
    device = leads.device
    cycle = windows.task.cycle
    span = max(season, 24)
    held = windows.available(STEPS_READ + season) // season
    seasons = max(min(SEASONS_READ, STEPS_READ // season, held), 2 * cycle) + 1
    past = windows.past(max(seasons * season, 16 * span)).clamp_(-ERROR_LIMIT, ERROR_LIMIT)
    edges = [0, *(round(span ** (index / 4)) for index in range(5))]
    spans = ((0, span), *pairwise(edges), (0, 4 * span), (0, 16 * span))
    means = average(past[:, -16 * span :], boxes(spans, 16 * span, device))
    level = means[:, :1].nan_to_num(0.0).where(~means[:, :1].isnan(), means[:, -1:].nan_to_num())

    # Profiles, (rows, phase, profile): what each expected of the latest season, and expects of those ahead.
    by_phase = past[:, -seasons * season :].unflatten(1, (seasons, season))
    ahead = min(cycle, int(leads[-1]) // season + 1)
    weights = _profile_weights(seasons, cycle, ahead, device)
    profiles = average(by_phase, weights, over_rows=True)
    count = len(SEASON_HALF_LIVES) + len(CYCLE_HALF_LIVES)
    slow = len(SEASON_HALF_LIVES) - 1
    profiles = profiles.where(~profiles.isnan(), profiles[..., count + slow, None])
    expected = profiles[..., :count]
    coming = profiles[..., count:]
    departures = by_phase[:, -1, :, None] - expected
    recent = boxes(((0, 1), (1, max(2, season // 6)), (max(2, season // 6), season)), season, device)
    recent_departures = average(departures.transpose(1, 2), recent).nan_to_num()

    # Shapes are centred on the season before them, so that a profile brings no level of its own.
    phase = leads % season
    future = leads // season % cycle
    seasonal = coming[..., : slow + 1] - known_mean(coming[..., : slow + 1], 1)
    cyclic = coming[..., slow + 1 :].unflatten(2, (ahead, -1)) - known_mean(
        expected[:, :, None, slow + 1 :], 1
    )
    shapes = torch.cat([seasonal[:, phase], cyclic[:, phase, future]], 2)

    # The shape stretched as it lately was, and departures carried over in proportion to each phase's spread.
    shape = expected[..., slow] - known_mean(expected[..., slow], 1)
    stretch = ((shape * departures[..., slow]).nanmean(1) / (shape.square().nanmean(1) + 0.05)).clamp(-1, 1)
    usual = shapes[..., slow]
    lift = recent_departures[:, slow].mean(1).tanh()
    stretched = [
        usual * stretch[:, None],
        (shapes[..., -1] - usual) * stretch[:, None],
        usual * lift[:, None],
    ]
    distance = (by_phase - coming[..., slow].contiguous()[:, None]).abs_()
    spread = average(distance, weights[:, count + slow, None], over_rows=True)
    spread = spread + 0.2 * known_mean(spread, 1) + 0.01
    relative = average((departures[..., [slow, -1]] / spread).transpose(1, 2), recent).clamp(-5, 5)
    by_lead = torch.cat(
        [shapes, torch.stack(stretched, 2), spread[:, phase] * relative.flatten(1)[:, None]], 2
    )

    volatility = known_mean(distance[:, -max(4, 96 // season) :].flatten(1), 1).nan_to_num(1.0)
    common = torch.cat([means[:, 1:] - level, recent_departures.flatten(1), level, torch.ones_like(level)], 1)
    return level, volatility, by_lead.nan_to_num_(), common.nan_to_num_()


@lru_cache(maxsize=64)
def _profile_weights(seasons: int, cycle: int, ahead: int, device: torch.device) -> Tensor:
    """``(seasons, profiles)``: all profiles for the latest season, then for the seasons ahead."""
    age = torch.arange(seasons - 1, -1, -1)

    def profile(target: int, period: int, half_life: float) -> Tensor:
        """For the season ``target`` after the latest, from those whole periods before it."""
        back = age + target
        weight = (0.5 ** ((back / period - 1) / half_life)).clamp(min=1e-9) * (
            (back > 0) & (back % period == 0)
        )
        return weight / weight.sum()

    columns = []
    for targets in ([0], range(1, ahead + 1)):
        columns += [profile(targets[0], 1, half_life) for half_life in SEASON_HALF_LIVES]
        columns += [profile(target, cycle, half_life) for target in targets for half_life in CYCLE_HALF_LIVES]
    return torch.stack(columns, 1).to(device)
