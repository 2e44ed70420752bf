"""Time stamps to integer steps and back."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset

DAY = 86_400 * 10**9
_MONTH_END = 30  # the last day of any month has this place in it


@dataclass(frozen=True)
class Grid:
    """Steps of ``size`` units, counted from 1970. A series' phase places it within the step.

    The unit is ``"ns"``, ``"B"`` (business days), ``"M"`` (months) or ``"integer"``.
    Steps under a day run in absolute time, and longer ones on the local calendar.
    """

    unit: str
    size: int

    @classmethod
    def of(cls, freq: Any) -> "Grid":
        """The grid of a pandas frequency, or of an integer step."""
        if isinstance(freq, int | np.integer):
            grid = cls("integer", int(freq))
        else:
            with warnings.catch_warnings(
                action="ignore", category=FutureWarning
            ):  # GluonTS spells "H" and "M"
                grid = cls._of_offset(to_offset(freq))
        if grid.size <= 0:
            raise ValueError(f"freq must be positive, not {freq!r}.")
        return grid

    @classmethod
    def _of_offset(cls, offset: Any) -> "Grid":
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
        raise ValueError(
            f"The frequency {offset.freqstr!r} is not supported. Use a fixed duration, business days, "
            "months, quarters or years, or number the steps with integers."
        )

    @property
    def freq(self) -> str | int:
        """What ``of`` turns back into this grid."""
        if self.unit == "ns":
            return to_offset(pd.Timedelta(self.size)).freqstr
        return self.size if self.unit == "integer" else f"{self.size}{'MS' if self.unit == 'M' else 'B'}"

    def __str__(self) -> str:
        return str(self.freq)

    @property
    def season(self) -> int:
        """The steps in the main cycle: an hour for seconds, then a day, a week for days, then a year."""
        if self.unit != "ns":
            cycle = {"B": 5, "M": 12, "integer": 1}[self.unit]
            return cycle // self.size if cycle % self.size == 0 else 1
        cycle = DAY // 24 if self.size < 60 * 10**9 else DAY if self.size < DAY else 7 * DAY
        cycle = 364 * DAY if self.size >= 7 * DAY else cycle
        return cycle // self.size if cycle % self.size == 0 and cycle // self.size <= 3600 else 1

    @property
    def cycle(self) -> int:
        """The seasons in the next cycle: hours in a day, days in a week, or weeks in a year."""
        if self.unit == "B" or (self.unit, self.size) == ("ns", DAY):
            return 52
        return 24 if self.unit == "ns" and self.size < 60 * 10**9 else 7

    @property
    def week(self) -> int:
        """The whole steps in a week; 0 for months and integers."""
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
        times = times if self._absolute else times.tz_localize(None)
        clock = in_nanoseconds(times).asi8
        if self.unit == "ns":
            return np.divmod(clock, self.size)
        days, time_of_day = np.divmod(clock, DAY)
        dates = days.astype("M8[D]")
        if self.unit == "B":
            units = np.busday_count(np.datetime64(0, "D"), dates)
            day = np.where(np.is_busday(dates), 0, 1)
        else:
            months = dates.astype("M8[M]")
            units = months.astype(np.int64)
            day = (dates - months).astype(np.int64)
            day = np.where((dates + 1).astype("M8[M]") > months, _MONTH_END, day)
        step, remainder = np.divmod(units, self.size)
        return step, (remainder * 32 + day) * DAY + time_of_day

    def stamps(self, step: np.ndarray, phase: np.ndarray, zone: Any = None) -> pd.Index:
        """The inverse of ``locate``, for times in this zone."""
        if self.unit in ("integer", "ns"):
            clock = step * self.size + phase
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
        if zone is not None and self._absolute:
            times = times.tz_localize("UTC").tz_convert(zone)
        elif zone is not None:
            times = times.tz_localize(zone, ambiguous=np.ones(len(times), bool), nonexistent="shift_forward")
        return times

    def snap(self, step: np.ndarray, phase: np.ndarray, anchor: np.ndarray) -> np.ndarray:
        """The nearest step of the grid with phase ``anchor``. Only fixed durations and integers have one."""
        return step + (2 * (phase - anchor) + self.size) // (2 * self.size)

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
        per_year = {"ns": 366 * DAY, "B": 262, "M": 12, "integer": 0}[self.unit]
        return days * per_year // 366 // self.size

    @property
    def _absolute(self) -> bool:
        return self.unit == "ns" and self.size < DAY


def zone_name(zone: Any) -> str:
    """A name from which pandas makes this time zone again."""
    name = pd._libs.tslibs.timezones.get_timezone(zone)
    return name if isinstance(name, str) else f"UTC{pd.Timestamp(0, tz=zone).isoformat()[-6:]}"


def in_nanoseconds(times: pd.DatetimeIndex) -> pd.DatetimeIndex:
    """``as_unit``, without its copy where the unit is right already."""
    return times if times.unit == "ns" else times.as_unit("ns")
