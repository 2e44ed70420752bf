"""Calendars whose steps are uneven: opening hours and working weeks, and certain days of the month.

Each numbers its ticks, which are whole days or parts of one, counted from 1970 on the local clock.
"""

import re
from functools import lru_cache
from itertools import groupby
from typing import Protocol, Self

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset

MINUTE = 60 * 10**9
DAY = 1440 * MINUTE
WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
THURSDAY = 3
"""The weekday of 1 January 1970."""
HOLIDAY_SHIFT = 4
"""A date may lie so many days from its day of the month, as weekends and holidays move it."""


class Schedule(Protocol):
    text: str
    """As the ``freq`` argument has it."""
    tick: int
    """In nanoseconds."""
    season: int
    per_week: int
    per_year: int
    """Steps. ``per_week`` is 0 if a week has no whole number of them."""

    def steps(self, ticks: np.ndarray) -> np.ndarray: ...

    def ticks(self, steps: np.ndarray) -> np.ndarray: ...

    def is_closed(self, ticks: np.ndarray) -> np.ndarray: ...


@lru_cache
def schedule_of(text: str) -> Schedule:
    return Timetable.parse(text) if " " in text and not text.startswith("days ") else MonthDays(text)


class Timetable:
    """The same ticks of every week. ``is_open`` is ``(7, ticks in a day)``, from Monday on."""

    def __init__(self, is_open: np.ndarray) -> None:
        self.is_open = is_open
        self.tick = DAY // is_open.shape[1]
        self.slots = np.flatnonzero(is_open)
        self.per_week = len(self.slots)
        self.per_year = self.per_week * 366 // 7
        per_day = set(is_open.sum(1).tolist()) - {0}
        self.season = max(per_day) if len(per_day) == 1 and per_day != {1} else self.per_week
        self.text = self._text()

    @classmethod
    def parse(cls, text: str) -> Self:
        """From text such as ``"D Sun-Thu"`` or ``"h Mon-Fri 09:00-12:00 13:00-17:00; Sat 09:00-12:00"``."""
        step, _, rest = text.partition(" ")
        tick = to_offset(step).nanos
        if tick < MINUTE or DAY % tick or tick % MINUTE:
            raise ValueError("its step must be whole minutes that divide a day")
        is_open = np.zeros(7 * DAY // tick, bool)
        for part in rest.split(";"):
            days, *hours = part.split()
            for day in _weekdays(days):
                for span in hours or ["00:00-24:00"]:
                    start, end = (_minutes(each) * MINUTE for each in span.split("-"))
                    count = -(-((end - start) % DAY or DAY) // tick)
                    is_open[((day * DAY + start) // tick + np.arange(count)) % len(is_open)] = True
        return cls(is_open.reshape(7, -1))

    @classmethod
    def seen_in(cls, clock: np.ndarray, tick: int) -> Self | None:
        """The opening times that these distinct, sorted times show, if chance cannot explain their gaps."""
        if tick < MINUTE or DAY % tick or tick % MINUTE:
            return None
        per_day = DAY // tick
        ticks = np.unique((clock - int(np.median(clock % tick)) + tick // 2) // tick)
        day, slot = np.divmod(ticks, per_day)
        seen = np.zeros((7, per_day), bool)
        seen[(day + THURSDAY) % 7, slot] = True
        passed = np.bincount((np.arange(day[0], day[-1] + 1) + THURSDAY) % 7, minlength=7)
        closed_days = ~seen.any(1) & (passed > 0)
        is_weekend = closed_days.tolist() == 5 * [False] + 2 * [True]
        if not is_weekend and (passed[closed_days].sum() < 4 or passed[closed_days].min() < 2):
            closed_days[:] = False
        is_open = ~closed_days[:, None] & _open_hours(seen.any(0), len(np.unique(day)))
        if passed.min() >= 4:  # enough weeks to tell a day that opens later or closes earlier
            within = np.maximum.accumulate(seen, 1) & np.maximum.accumulate(seen[:, ::-1], 1)[:, ::-1]
            is_shorter = (is_open & ~within).sum(1) * passed >= 12
            is_open &= within | ~is_shorter[:, None]
        found = cls(is_open)
        first, last = found.steps(ticks[[0, -1]])
        return None if is_open.all() or len(ticks) < 0.7 * (last - first + 1) else found

    def steps(self, ticks: np.ndarray) -> np.ndarray:
        """A closed tick gets the next open one's."""
        week, slot = np.divmod(ticks + THURSDAY * self.is_open.shape[1], self.is_open.size)
        return np.asarray(week * self.per_week + np.searchsorted(self.slots, slot))

    def ticks(self, steps: np.ndarray) -> np.ndarray:
        week, place = np.divmod(steps, self.per_week)
        return np.asarray(week * self.is_open.size + self.slots[place] - THURSDAY * self.is_open.shape[1])

    def is_closed(self, ticks: np.ndarray) -> np.ndarray:
        return np.asarray(self.ticks(self.steps(ticks)) != ticks)

    def _text(self) -> str:
        days_by_hours: dict[str, list[str]] = {}
        for row, days in groupby(range(7), lambda day: tuple(self.is_open[day].tolist())):
            first, *later = (WEEKDAYS[day] for day in days)
            edges = np.flatnonzero(np.diff([False, *row, False])) * self.tick // MINUTE
            clocks = [f"{minute // 60:02}:{minute % 60:02}" for minute in edges]
            hours = "".join(f" {start}-{end}" for start, end in zip(clocks[::2], clocks[1::2], strict=True))
            if any(row):
                days_by_hours.setdefault("" if all(row) else hours, []).append("-".join([first, *later[-1:]]))
        step = to_offset(pd.Timedelta(self.tick, "ns")).freqstr
        return f"{step} " + "; ".join(",".join(days) + hours for hours, days in days_by_hours.items())


def _weekdays(text: str) -> list[int]:
    days = []
    for span in text.title().split(","):
        first, last = (WEEKDAYS.index(span.split("-")[end]) for end in (0, -1))
        days += [(first + later) % 7 for later in range((last - first) % 7 + 1)]
    return days


def _minutes(clock: str) -> int:
    hour, _, minute = clock.partition(":")
    return 60 * int(hour) + int(minute or 0)


def _open_hours(seen: np.ndarray, days: int) -> np.ndarray:
    """``(ticks in a day,)``. A stretch is closed if it was passed over on four days, and for 12 ticks."""
    stretch = np.cumsum(np.diff(seen, prepend=seen[-1]))
    stretch %= max(1, stretch[-1])  # a night runs through midnight
    return np.asarray(seen | (days < 4) | (np.bincount(stretch)[stretch] * days < 12))


class MonthDays:
    """``"days 1,15"``, in which 31 is the last day; or a pandas offset such as ``"BME"``."""

    tick = DAY
    per_week = 0

    def __init__(self, text: str) -> None:
        self.text = text
        if text.startswith("days "):
            days = np.unique([int(day) for day in re.split("[ ,]+", text.replace("last", "31"))[1:]])
            if days[0] < 1 or days[-1] > 31 or (days[:-1] > 27).any():
                raise ValueError("its days must lie from 1 to 31, and apart in February too")
            self.text = "days " + ",".join(map(str, days))
            months = np.arange("1690", "2261", dtype="M8[M]")[:, None]
            first, following = (each.astype("M8[D]").astype(np.int64) for each in (months, months[1:]))
            self.dates = np.minimum(first[:-1] + days - 1, following - 1).ravel()
        else:
            self.dates = pd.date_range("1690", "2260", freq=text).asi8 // DAY
        self.before_1970 = int(np.searchsorted(self.dates, 0))
        self.season = self.per_year = round(len(self.dates) / 570)

    @classmethod
    def seen_in(cls, times: pd.DatetimeIndex, days_apart: float) -> Schedule | None:
        """The usual such calendar that most of these distinct times lie on, and all lie near."""
        day = pd.Series(np.where(times.is_month_end, 31, times.day)).value_counts().index
        weekday = WEEKDAYS[times[0].weekday()].upper()
        by_steps_in_a_year = {
            36: ["days " + ",".join(map(str, day[:3]))],
            24: ["days " + ",".join(map(str, day[:2]))],
            12: ["BME", "BMS", f"WOM-{min(4, (times[0].day + 6) // 7)}{weekday}"],
            4: ["BQE", "BQS"],
            1: ["BYE", "BYS"],
        }
        dates = times.asi8 // DAY
        for per_year, texts in by_steps_in_a_year.items():
            for text in texts if abs(per_year * days_apart / 365 - 1) < 0.2 else ():
                if text.startswith("days") and (np.sort(day[: per_year // 12])[:-1] > 27).any():
                    continue
                found = schedule_of(text)
                steps = found.steps(dates)
                fits = np.mean(found.ticks(steps) == dates) >= 0.6 and not found.is_closed(dates).any()
                if fits and len(np.unique(steps)) == len(np.unique(dates)) >= 4:
                    return found
        return None

    def steps(self, ticks: np.ndarray) -> np.ndarray:
        """The nearest."""
        return np.searchsorted((self.dates[:-1] + self.dates[1:]) / 2, ticks) - self.before_1970

    def ticks(self, steps: np.ndarray) -> np.ndarray:
        return np.asarray(self.dates.take(steps + self.before_1970, mode="clip"))

    def is_closed(self, ticks: np.ndarray) -> np.ndarray:
        return np.asarray(np.abs(self.ticks(self.steps(ticks)) - ticks) > HOLIDAY_SHIFT)
