"""Time stamps to integer steps and back."""

import re
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset

from .schedules import DAY, WEEKDAYS, Schedule, schedule_of

_MONTH_END = 30  # the last day of any month has this place in it
_POLARS_UNITS = {"m": "min", "d": "D", "w": "W", "mo": "MS", "q": "QS", "y": "YS"}


@dataclass(frozen=True)
class Grid:
    """Steps of ``size`` units, counted from 1970. A series' phase places it within the step.

    The unit is ``"ns"``, ``"B"`` (business days), ``"M"`` (months) or ``"integer"``. Any other is the text of
    a schedule, and ``size`` is then its tick. Even steps under a day run in absolute time, and all others on
    the local calendar.
    """

    unit: str
    size: int

    @classmethod
    def of(cls, freq: Any) -> "Grid":
        """The grid of a pandas or polars frequency, of a schedule's text, or of an integer step."""
        if isinstance(freq, str) and re.fullmatch("(1|2|3|4|6|12)m", freq):
            raise ValueError(
                f"{freq!r} is minutes to polars and months to pandas: pass freq='{freq}in' or "
                f"freq='{freq[:-1]}MS'."
            )
        try:
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # GluonTS has "H" and "M"
                grid = cls._of_text(freq) if isinstance(freq, str) else cls._of_offset(freq)
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"The frequency {freq!r} is not supported: {str(error).split(', failed')[0]}. Use one "
                "such as '15min', 'B', 'MS', 'D Sun-Thu' or 'h Mon-Fri 09:00-17:00', or an integer step."
            ) from None
        if grid.size <= 0:
            raise ValueError(f"freq must be positive, not {freq!r}.")
        return grid

    @classmethod
    def on(cls, schedule: Schedule) -> "Grid":
        return cls("B", 1) if schedule.text == "D Mon-Fri" else cls(schedule.text, schedule.tick)

    @classmethod
    def _of_text(cls, text: str) -> "Grid":
        if match := re.fullmatch(r"(\d+)(m|d|w|mo|q|y|i)", text):
            count, unit = match.groups()
            return cls._of_offset(int(count) if unit == "i" else count + _POLARS_UNITS[unit])
        if re.match(r"days \d|\w+ (mon|tue|wed|thu|fri|sat|sun)", text, re.IGNORECASE):
            return cls.on(schedule_of(text))
        return cls._of_offset(text)

    @classmethod
    def _of_offset(cls, freq: Any) -> "Grid":
        if isinstance(freq, int | np.integer):
            return cls("integer", int(freq))
        offset = to_offset(freq)
        offsets = pd.offsets
        if isinstance(offset, offsets.Tick):
            return cls("ns", offset.nanos)
        if isinstance(offset, offsets.Week):
            return cls("ns", 7 * DAY * offset.n)
        if type(offset) is offsets.BusinessDay:
            return cls("B", offset.n)
        for months, kinds in {
            1: (offsets.MonthBegin, offsets.MonthEnd),
            3: (offsets.QuarterBegin, offsets.QuarterEnd),
            12: (offsets.YearBegin, offsets.YearEnd),
        }.items():
            if isinstance(offset, kinds):
                return cls("M", months * offset.n)
        return cls.on(schedule_of(_as_schedule(offset)))

    @property
    def schedule(self) -> Schedule | None:
        return None if self.unit in ("ns", "B", "M", "integer") else schedule_of(self.unit)

    @property
    def freq(self) -> str | int:
        """What ``of`` turns back into this grid."""
        if self.schedule:
            return self.unit
        if self.unit == "ns":
            return to_offset(pd.Timedelta(self.size, "ns")).freqstr
        return self.size if self.unit == "integer" else f"{self.size}{'MS' if self.unit == 'M' else 'B'}"

    def __str__(self) -> str:
        return str(self.freq)

    @property
    def season(self) -> int:
        """The steps in the main cycle: an hour for seconds, then a day, a week for days, then a year."""
        if self.schedule:
            return self.schedule.season
        if self.unit != "ns":
            cycle = {"B": 5, "M": 12, "integer": 1}[self.unit]
            return cycle // self.size if cycle % self.size == 0 else 1
        cycle = DAY // 24 if self.size < 60 * 10**9 else DAY if self.size < DAY else 7 * DAY
        cycle = 364 * DAY if self.size >= 7 * DAY else cycle
        return cycle // self.size if cycle % self.size == 0 and cycle // self.size <= 3600 else 1

    @property
    def cycle(self) -> int:
        """The seasons in the next cycle: hours in a day, days in a week, or weeks in a year."""
        if self.schedule and self.week:
            return 52 if self.season == self.week else self.week // self.season
        if self.unit == "B" or (self.unit, self.size) == ("ns", DAY):
            return 52
        return 24 if self.unit == "ns" and self.size < 60 * 10**9 else 7

    @property
    def week(self) -> int:
        """The whole steps in a week; 0 for months and integers."""
        if self.schedule:
            return self.schedule.per_week
        return {"ns": 7 * DAY, "B": 5}.get(self.unit, 0) // self.size

    @property
    def metric_season(self) -> int:
        """The season of MASE, which GluonTS takes as 1 for days and weeks."""
        return 1 if self.unit == "ns" and self.size >= DAY else self.season

    def locate(self, times: pd.Index) -> tuple[np.ndarray, np.ndarray]:
        """The step and the phase of each time stamp."""
        if (self.unit == "integer") == isinstance(times, pd.DatetimeIndex):
            raise ValueError(f"Times of type {times.dtype} do not fit this predictor's frequency, {self}.")
        if self.unit == "integer":
            return np.divmod(times.to_numpy(np.int64), self.size)
        times = times if self.is_absolute else times.tz_localize(None)
        clock = in_nanoseconds(times).asi8
        if self.unit == "ns":
            return np.divmod(clock, self.size)
        if self.schedule:
            return self.schedule.steps(clock // self.size), clock % self.size
        days, time_of_day = np.divmod(clock, DAY)
        dates = days.astype("M8[D]")
        if self.unit == "B":
            units = np.busday_count(np.datetime64(0, "D"), dates)
            day = np.zeros_like(units)
        else:
            months = dates.astype("M8[M]")
            units = months.astype(np.int64)
            day = (dates - months).astype(np.int64)
            day = np.where((dates + 1).astype("M8[M]") > months, _MONTH_END, day)
        step, remainder = np.divmod(units, self.size)
        return step, (remainder * 32 + day) * DAY + time_of_day

    def is_closed(self, times: pd.Index) -> np.ndarray:
        """Whether the calendar has no step at each of these times."""
        schedule = schedule_of("D Mon-Fri") if self.unit == "B" else self.schedule
        if schedule is None:
            return np.zeros(len(times), bool)
        return schedule.is_closed(in_nanoseconds(times.tz_localize(None)).asi8 // schedule.tick)

    def stamps(self, step: np.ndarray, phase: np.ndarray, zone: Any = None) -> pd.Index:
        """The inverse of ``locate``, for times in this zone."""
        if self.unit in ("integer", "ns"):
            clock = step * self.size + phase
        elif self.schedule:
            clock = self.schedule.ticks(step) * self.size + phase
        else:
            days, time_of_day = np.divmod(phase, DAY)
            units = step * self.size + days // 32
            day = days % 32
            if self.unit == "B":
                dates = np.busday_offset(np.datetime64(0, "D"), units)
            else:
                months = units.astype("M8[M]")
                dates = np.minimum(months.astype("M8[D]") + day, (months + 1).astype("M8[D]") - 1)
            clock = dates.astype(np.int64) * DAY + time_of_day
        if self.unit == "integer":
            return pd.Index(clock)
        times = pd.DatetimeIndex(clock.astype("M8[ns]"))
        if zone is not None and self.is_absolute:
            times = times.tz_localize("UTC").tz_convert(zone)
        elif zone is not None:
            times = times.tz_localize(zone, ambiguous=np.ones(len(times), bool), nonexistent="shift_forward")
        return times

    def snap(self, step: np.ndarray, phase: np.ndarray, anchor: np.ndarray) -> np.ndarray:
        """The nearest step of the grid with phase ``anchor``; for fixed durations, months and integers."""
        length = 32 * DAY * self.size if self.unit == "M" else self.size
        return step + (2 * (phase - anchor) + length) // (2 * length)

    def period(self, time: Any, freqs: tuple[pd.DateOffset, ...]) -> pd.Period:
        """The period that GluonTS would give a time on this grid. Integer steps count as days.

        An entry's time starts a period of one of the entries' ``freqs``. A frame has none.
        """
        if self.unit == "integer":
            return pd.Period(ordinal=int(time) // self.size, freq="D")
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # periods of business days
            given = (pd.Period(time, freq) for freq in freqs)
            started = next((period for period in given if period.start_time == time), None)
            return pd.Period(time, self._period_freq(time)) if started is None else started

    def _period_freq(self, time: pd.Timestamp) -> Any:
        """As pandas infers it for a frame.

        A week ends on the time, and a quarter or year starts or ends on it.
        """
        if self.schedule:  # GluonTS has no such periods
            return Grid("ns", self.size).freq if self.week else "M"
        last_month = time.month if time.is_month_end else (time.month - 2) % 12 + 1
        anchored = {
            ("ns", 7 * DAY): pd.offsets.Week(weekday=time.weekday()),
            ("M", 3): pd.offsets.QuarterEnd(startingMonth=10 + (last_month - 1) % 3),
            ("M", 12): pd.offsets.YearEnd(month=last_month),
        }
        return anchored.get(
            (self.unit, self.size), str(self) if self.unit == "ns" else f"{self.size}{self.unit}"
        )

    @property
    def longest_gap(self) -> int:
        """The steps in five years, but from a hundred to a million. More is taken for a mistyped time."""
        return 1_000_000 if self.unit == "integer" else max(100, min(self.steps_in(5 * 366), 1_000_000))

    def steps_in(self, days: int) -> int:
        """About how many whole steps last so many days; none on an integer grid."""
        if self.schedule:
            return days * self.schedule.per_year // 366
        per_year = {"ns": 366 * DAY, "B": 262, "M": 12, "integer": 0}[self.unit]
        return days * per_year // 366 // self.size

    @property
    def is_absolute(self) -> bool:
        """Whether its steps run through a clock change."""
        return self.unit == "ns" and self.size < DAY


def _as_schedule(offset: Any) -> str:
    """The text of a pandas offset's schedule. Its holidays are left out: they are missing values."""
    offsets = pd.offsets
    if offset.n != 1:
        raise ValueError("it skips steps of an uneven calendar")
    if isinstance(offset, offsets.SemiMonthBegin | offsets.SemiMonthEnd):
        return f"days {offset.day_of_month},{1 if isinstance(offset, offsets.SemiMonthBegin) else 31}"
    if isinstance(offset, offsets.BusinessHour | offsets.CustomBusinessDay):
        mask = getattr(offset.calendar, "weekmask", 5 * [True])
        days = ",".join(day for day, is_open in zip(WEEKDAYS, mask, strict=False) if is_open)
        if isinstance(offset, offsets.CustomBusinessDay):
            return f"D {days}"
        hours = (f"{start:%H:%M}-{end:%H:%M}" for start, end in zip(offset.start, offset.end, strict=True))
        return f"h {days} {' '.join(hours)}"
    return str(offset.freqstr).replace("CBM", "BM")


def zone_name(zone: Any) -> str:
    """A name from which pandas makes this time zone again."""
    name = pd._libs.tslibs.timezones.get_timezone(zone)
    return name if isinstance(name, str) else f"UTC{pd.Timestamp(0, tz=zone).isoformat()[-6:]}"


def in_nanoseconds(times: pd.DatetimeIndex) -> pd.DatetimeIndex:
    """``as_unit``, without its copy where the unit is right already."""
    return times if times.unit == "ns" else times.as_unit("ns")
