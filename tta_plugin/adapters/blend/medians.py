"""Seasonal profiles as medians, which a holiday, a promotion or a closure in the past does not bend."""

import torch
from torch import Tensor

from ...arrays import known_mean
from ..windows import ERROR_LIMIT, Task, Windows
from .features import STEPS_READ

MEDIAN_FEATURES = 10
SEASONS_READ = 14
CYCLES_READ = 8
LONGEST_CYCLE = 16_384
RECENT = 5
"""How many of them the shorter medians read."""


def periods(task: Task) -> tuple[int, int]:
    """The steps back to the same phase, and to that of the next cycle where steps are shorter than a day."""
    season = 1 if task.week == 1 else task.season  # a week is compared with the weeks just before it
    cycle = season * task.cycle
    return season, cycle if task.week > 7 and cycle <= LONGEST_CYCLE else season


def periods_read(period: int, most: int) -> int:
    """How many periods of the past to read: fewer if they are long, but at least two."""
    return min(most, max(2, STEPS_READ // period))


def same_phase(leads: Tensor, period: int, count: int) -> Tensor:
    """``(leads, count)``: the latest past steps at each lead's phase, as columns counted from the end."""
    return (leads % period)[:, None] - period * torch.arange(1, count + 1, device=leads.device)


def median_features(windows: Windows, leads: Tensor, level: Tensor, unit: Tensor) -> Tensor:
    """``(rows, leads, MEDIAN_FEATURES)``, measured from ``level`` in ``unit``, which are ``(rows, 1)``."""
    season, cycle = periods(windows.task)
    seasons = periods_read(season, SEASONS_READ)
    cycles = periods_read(cycle, CYCLES_READ)
    past = windows.past(max(seasons * season, cycles * cycle) + max(season, 7))

    def read(columns: Tensor) -> Tensor:
        values = past[:, columns].clamp_(-ERROR_LIMIT, ERROR_LIMIT).flatten(1)
        return (values - level).div_(unit).unflatten(1, columns.shape)

    columns = []
    for values in (read(same_phase(leads, season, seasons)), read(same_phase(leads, cycle, cycles))):
        median = _median(values)
        deviation = (values - median[..., None]).abs().nanmean(2)
        columns += [values[..., 0], _median(values[..., :RECENT]), (deviation + 0.02).log() / 2]
    columns.append(median)  # that of all the cycles

    # How the latest values depart from their own medians.
    latest = -1 - torch.arange(max(7, min(season, 24)), device=leads.device) * max(1, season // 24)
    values = read(latest[:, None] - cycle * torch.arange(min(RECENT, cycles) + 1, device=leads.device))
    departures = values[..., 0] - _median(values[..., 1:])
    columns += [departures[:, :1], known_mean(departures[:, :3], 1), _median(departures)[:, None]]
    return torch.stack([column.expand(len(windows), len(leads)) for column in columns], 2)


def _median(values: Tensor) -> Tensor:
    """Of the known values on the last axis; of an even number, the mean of the middle two."""
    ordered = values.sort(-1).values
    count = (~values.isnan()).sum(-1, keepdim=True)
    middle = torch.cat([(count - 1) // 2, count // 2], -1).clamp_(0, values.shape[-1] - 1)
    return ordered.gather(-1, middle).mean(-1)
