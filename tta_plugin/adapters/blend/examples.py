"""The network's inputs for a forecast, and its training examples from the series' history."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...arrays import known_mean
from ..windows import Task, Windows
from .drivers import driver_count, driver_features
from .features import BY_LEAD, COMMON, Features, seasonal_features
from .medians import MEDIAN_FEATURES, median_features

HEIGHT_UNIT = 4
"""The first input is the level's height above zero, levelled off at 8 and divided by this."""
SLOW_PROFILE = 3
LAST_VALUE = 1 + BY_LEAD
"""Their places among the inputs."""
LEADS_PER_WINDOW = 8
MOST_VALUES = 2**26
"""The most that one draw reads. Where seasons are very long, it takes more leads from fewer windows."""
WINDOWS_PER_BATCH = 256
RECENCY = 1.5
"""A drawn window's age is a uniform share of the history, raised to this power."""


class Problem(NamedTuple):
    inputs: Tensor
    """``(rows, leads, input_count)``"""
    level: Tensor
    unit: Tensor
    """``(rows, 1)``: the network's outputs are ``(value - level) / unit``."""


class Examples(NamedTuple):
    """One row per series, cutoff and lead."""

    inputs: Tensor
    target: Tensor
    unit: Tensor
    slot: Tensor


def input_count(task: Task) -> int:
    return BY_LEAD + COMMON + 5 + MEDIAN_FEATURES + driver_count(task)


def problem_of(windows: Windows, features: Features, leads: Tensor, covariate_scales: Tensor) -> Problem:
    """For leads counted from 0, and their ``seasonal_features``."""
    season = windows.task.season
    recent = windows.past(season if season >= 12 else max(4 * season, 12))
    deviation = known_mean((recent - features.level).abs(), 1).nan_to_num(1.0)
    unit = deviation + 0.5 * features.volatility + 0.03
    height = (features.level - windows.zero[:, None]) / unit
    common = [
        features.common[:, :-2] / unit,
        features.level,
        unit.log(),
        height.asinh() / 2,
        features.volatility / unit,
    ]
    lead = torch.stack([leads / windows.task.horizon, 1 / (1 + leads)], 1)
    parts = [
        (8 * (height / 8).tanh() / HEIGHT_UNIT)[:, None].expand(-1, len(leads), -1),
        features.by_lead / unit[..., None],
        torch.cat(common, 1)[:, None].expand(-1, len(leads), -1),
        lead.expand(len(windows), -1, -1),
        median_features(windows, leads, features.level, unit),
        driver_features(windows, leads, covariate_scales[windows.slot]),
    ]
    return Problem(torch.cat(parts, 2).nan_to_num_().clamp_(-8, 8), features.level, unit)


def draw_examples(
    series: Windows, held: Tensor, rows: int, covariate_scales: Tensor, generator: torch.Generator
) -> Examples:
    """About this many, from each series' last ``held`` cutoffs, among which recent ones are favoured."""
    task = series.task
    horizon = task.horizon
    values_per_window = 2 * task.cycle * task.season
    count = min(
        -(-rows // min(LEADS_PER_WINDOW, task.prediction_length)), 1 + MOST_VALUES // values_per_window
    )
    lead_count = max(LEADS_PER_WINDOW, rows // count)
    draws = torch.rand(2, count, generator=generator, dtype=torch.float64).to(held.device)
    owners = torch.searchsorted(held.cumsum(0), (draws[0] * held.sum()).long(), right=True)
    backs = 1 + (draws[1] ** RECENCY * held[owners]).long()
    parts = []
    for owner, back in zip(owners.split(WINDOWS_PER_BATCH), backs.split(WINDOWS_PER_BATCH), strict=True):
        leads = torch.randperm(task.prediction_length, generator=generator)[:lead_count]
        leads = task.lead_time + leads.sort().values.to(held.device)
        windows = series[owner].earlier(back)
        problem = problem_of(windows, seasonal_features(windows, leads), leads, covariate_scales)
        # The leads that have passed: the last column of ``past`` lies ``ahead`` steps after the cutoff.
        ahead = back.clamp(max=horizon)[:, None]
        column = (horizon - ahead + leads).clamp(max=horizon - 1)
        actual = series[owner].earlier(back - ahead[:, 0]).past(horizon).gather(1, column)
        row, lead = ((leads < ahead) & ~actual.isnan()).nonzero().unbind(1)
        target = ((actual - problem.level) / problem.unit).clamp(-20, 20)
        parts.append((problem.inputs[row, lead], target[row, lead], problem.unit[row, 0], windows.slot[row]))
    return Examples(*map(torch.cat, zip(*parts, strict=True)))


def structure(examples: Examples) -> Tensor:
    """The share of the last value's error that the level and the seasonal profile remove, with no training.

    On random walks it is below 0.
    """
    last = examples.inputs[:, LAST_VALUE]
    profile = examples.inputs[:, SLOW_PROFILE]
    errors = examples.target - torch.stack([last, profile, (last + profile) / 2])
    sizes = torch.stack([errors.abs().mean(1), errors.square().mean(1).sqrt()])
    return 1 - (sizes[:, 1:] / sizes[:, :1].clamp(min=1e-6)).min()
