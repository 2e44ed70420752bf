"""Features of what is known about the steps ahead: the calendar, holidays and covariates."""

import torch
from torch import Tensor

from ...arrays import known_mean
from ..windows import Task, Windows

SEASONS_READ = 14
STEPS_READ = 1500
"""At least. A covariate is measured against so long a past that its values mean the same in each window."""
HARMONICS = 3
PER_COVARIATE = 10


def driver_count(task: Task) -> int:
    calendar = 3 * 2 * HARMONICS + 2  # sines and cosines of the day, the week and the year; and of the month
    holidays = 7
    covariates = PER_COVARIATE * len(task.dynamic_covariates) + 2 * len(task.static_covariates)
    return calendar + holidays + covariates


def driver_features(windows: Windows, leads: Tensor) -> Tensor:
    """``(rows, leads, driver_count)``, for leads counted from 0. What is unknown is 0."""
    task = windows.task
    season = 1 if task.season == 52 else task.season  # a week is compared with the weeks just before it
    length = max(min(SEASONS_READ, max(2, 4096 // season)) * season, STEPS_READ)
    # In a row that runs from the past through the horizon: each lead's column, and those at its phase before.
    target = length + leads
    seasons_back = torch.arange(1, min(SEASONS_READ, length // season) + 1, device=leads.device)
    same_phase = length + (leads % season)[:, None] - season * seasons_back

    columns = _calendar(windows, leads) + _holidays(windows, leads, same_phase[:, :4] - length)
    covariates = windows.covariates(length)
    for name in task.dynamic_covariates:
        values = torch.nn.functional.pad(
            covariates[name], (0, length + task.horizon - covariates[name].shape[1]), value=torch.nan
        )
        if name in task.label_covariates:
            values = _target_encoded(values, windows.past(length))
        columns += _magnitudes(values, target, length)
        columns += _contrasts(_standardised(values, length), target, same_phase, length)
    for name in task.static_covariates:
        value = covariates[name][:, None]
        is_label = name in task.label_covariates
        columns += [value.sin(), value.cos()] if is_label else [value.asinh() / 4, value.isnan()]
    shape = (len(windows), len(leads))
    return torch.stack([column.float().expand(shape) for column in columns], 2).nan_to_num_(0.0)


def _calendar(windows: Windows, leads: Tensor) -> list[Tensor]:
    days = windows.calendar(leads + 1)
    turns = torch.stack([days.frac(), (days.floor() + 3) % 7 / 7, days % 365.2425 / 365.2425])
    waves = [
        wave(2 * torch.pi * k * turns) for k in range(1, HARMONICS + 1) for wave in (torch.sin, torch.cos)
    ]
    month = 2 * torch.pi * days.floor() / 30.436875
    return [0.5 * wave for wave in (*torch.cat(waves), month.sin(), month.cos())]  # larger ones overfit


def _holidays(windows: Windows, leads: Tensor, same_phase: Tensor) -> list[Tensor]:
    """At the lead, on its eve and the day after; and in the past that the profiles were taken from."""
    offsets = torch.cat([leads + 1, same_phase.flatten() + 1, leads.new_zeros(1)])
    now, earlier, at_cutoff = windows.holidays(offsets).split([len(leads), same_phase.numel(), 1], 1)
    earlier = earlier.unflatten(1, same_phase.shape)
    around = [windows.holidays(leads + 1, days) for days in (1, -1, -7)]
    return [2 * flag.clamp(max=2) for flag in (now, *around, earlier[..., 0], earlier.mean(2), at_cutoff)]


def _contrasts(values: Tensor, target: Tensor, same_phase: Tensor, length: int) -> list[Tensor]:
    """A covariate at the lead and at the cutoff, and how it differs from what the series has lately met."""
    now = values[:, target]
    earlier = values[:, same_phase]
    last = values[:, length - 1, None]
    usual = [earlier[..., 0], earlier[..., :4].nanmean(2), earlier.nanmean(2), last, values[:, target - 1]]
    return [now, *(now - each for each in usual), last, earlier[..., 0]]


def _magnitudes(values: Tensor, target: Tensor, length: int) -> list[Tensor]:
    """A covariate's distance from zero, which is what matters of a wind's components."""
    usual = known_mean(values[:, :length].square(), 1).sqrt()
    size = (values[:, target] / (2 * usual)).nan_to_num(0.0).clamp(-2, 2)
    return [size, size.square()]


def _standardised(values: Tensor, length: int) -> Tensor:
    """By the past alone. A flag that was never raised there counts as three deviations."""
    centred = values - known_mean(values[:, :length], 1)
    deviation = known_mean(centred[:, :length].square(), 1).sqrt()
    return (
        (centred / deviation.maximum(centred.abs() / 3).maximum(1e-6 * values.abs()))
        .nan_to_num(0.0)
        .where(~values.isnan(), torch.nan)
    )


def _target_encoded(labels: Tensor, past: Tensor) -> Tensor:
    """Each label as the mean of the series' past under it, drawn to the mean of all."""
    codes = labels.nan_to_num(-1.0)
    place = torch.searchsorted(codes.sort(1).values, codes)
    seen = place[:, : past.shape[1]]
    centred = (past - known_mean(past, 1)).nan_to_num_()
    total = past.new_zeros(place.shape).scatter_add_(1, seen, centred)
    count = past.new_ones(place.shape).scatter_add_(1, seen, (~past.isnan()).float())
    return (total / count).gather(1, place).where(~labels.isnan(), torch.nan)
