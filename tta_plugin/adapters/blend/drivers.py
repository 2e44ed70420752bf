"""Features of what is known about the steps ahead: the calendar, holidays and covariates."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...arrays import VALUES_PER_BATCH, known_mean
from ..windows import Task, Windows
from .medians import SEASONS_READ, periods, periods_read, same_phase

LONG_PAST = 1500
"""A covariate is measured against so many steps, so that its values mean the same in each window."""
USUALLY_KNOWN = 0.8
HARMONICS = 3
PER_COVARIATE = 10


def driver_count(task: Task) -> int:
    calendar = 3 * 2 * HARMONICS + 2  # sines and cosines of the day, the week and the year; and of the month
    holidays = 7
    covariates = PER_COVARIATE * len(task.dynamic_covariates) + 2 * len(task.static_covariates)
    return calendar + holidays + covariates


def covariate_scales(series: Windows) -> Tensor:
    """``(rows, dynamic covariates, 3)``: each one's mean, deviation and known share over the long past."""
    names = series.task.dynamic_covariates
    scales = series.loc.new_zeros(len(series), len(names), 3)
    if not scales.numel():
        return scales
    size = 1 + VALUES_PER_BATCH // (LONG_PAST * (1 + len(names)))
    for rows in torch.arange(len(series), device=scales.device).split(size):
        covariates = series[rows].covariates(LONG_PAST)
        values = torch.stack([covariates[name][:, :LONG_PAST] for name in names], 1)
        mean = known_mean(values, 2)
        deviation = known_mean((values - mean).square(), 2).sqrt()
        steps = series[rows].length.clamp(1, LONG_PAST)
        known = (~values.isnan()).sum(2, keepdim=True) / steps[:, None, None]
        scales[rows] = torch.cat([mean, deviation, known], 2)
    return scales


def lacks_covariates(windows: Windows, scales: Tensor) -> Tensor:
    """``(rows, horizon)``: where a future covariate is missing that was nearly always known before."""
    lacks = torch.zeros_like(windows.frozen, dtype=torch.bool)
    covariates = windows.covariates(1)
    for name, known in zip(windows.task.dynamic_covariates, scales[..., 2].T, strict=True):
        if covariates[name].shape[1] > 1:
            lacks |= covariates[name][:, 1:].isnan() & (known[:, None] > USUALLY_KNOWN)
    return lacks


def driver_features(windows: Windows, leads: Tensor, scales: Tensor) -> Tensor:
    """``(rows, leads, driver_count)``, for leads from 0 and the rows' ``covariate_scales``; 0 if unknown."""
    task = windows.task
    season = periods(task)[0]
    seasons = periods_read(season, SEASONS_READ)
    earlier = same_phase(leads, season, seasons)
    columns = _calendar(windows, leads) + _holidays(windows, leads, earlier[:, :4])

    has_labels = not set(task.label_covariates).isdisjoint(task.dynamic_covariates)
    length = max(seasons * season, LONG_PAST * has_labels)
    covariates = windows.covariates(length)
    for name, (mean, deviation, _) in zip(
        task.dynamic_covariates, scales.permute(1, 2, 0)[..., None], strict=True
    ):
        values = covariates[name]
        values = pad(values, (0, length + task.horizon - values.shape[1]), value=torch.nan)
        if name in task.label_covariates:
            values = _target_encoded(values, windows.past(length))
            mean, deviation = torch.zeros_like(mean), torch.full_like(mean, 0.3)
        columns += _magnitudes(values[:, length + leads], mean.hypot(deviation))
        columns += _contrasts(
            _standardised(values, mean, deviation), length + leads, length + earlier, length
        )
    for name in task.static_covariates:
        value = covariates[name][:, None]
        is_label = name in task.label_covariates
        columns += [value.sin(), value.cos()] if is_label else [value.asinh() / 4, value.isnan()]
    shape = (len(windows), len(leads))
    return torch.stack([column.float().expand(shape) for column in columns], 2).nan_to_num_(0.0)


def _calendar(windows: Windows, leads: Tensor) -> list[Tensor]:
    days = windows.calendar(leads + 1)
    turns = torch.stack([days.frac(), (days.floor() + 3) % 7 / 7, days % 365.2425 / 365.2425]).float()
    waves = [
        wave(2 * torch.pi * k * turns) for k in range(1, HARMONICS + 1) for wave in (torch.sin, torch.cos)
    ]
    # Pay days show in daily data. In other data, the day of the month only helps to learn dates by heart.
    month = 2 * torch.pi * days.floor() / 30.436875 if 1 < windows.task.week <= 7 else torch.nan * days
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


def _magnitudes(values: Tensor, usual: Tensor) -> list[Tensor]:
    """A covariate's distance from zero, which is what matters of a wind's components."""
    size = (values / (2 * usual)).nan_to_num(0.0).clamp(-2, 2)
    return [size, size.square()]


def _standardised(values: Tensor, mean: Tensor, deviation: Tensor) -> Tensor:
    """Within three deviations, which is also what a flag counts as that was never raised before."""
    least = (1e-6 * mean.abs()).clamp(min=1e-100)
    return ((values - mean) / deviation.maximum(least)).clamp_(-3, 3).float()


def _target_encoded(labels: Tensor, past: Tensor) -> Tensor:
    """Each label as the mean of the series' past under it, drawn to the mean of all."""
    codes = labels.nan_to_num(-1.0)
    place = torch.searchsorted(codes.sort(1).values, codes)
    seen = place[:, : past.shape[1]]
    centred = (past - known_mean(past, 1)).nan_to_num_()
    total = past.new_zeros(place.shape).scatter_add_(1, seen, centred)
    count = past.new_ones(place.shape).scatter_add_(1, seen, (~past.isnan()).float())
    return (total / count).gather(1, place).where(~labels.isnan(), torch.nan)
