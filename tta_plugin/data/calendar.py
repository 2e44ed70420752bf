"""Which days are holidays, for each series."""

from collections.abc import Hashable, Iterable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

Region = str | tuple[str, ...]
"""A country or subdivision such as ``"AU-VIC"``, or ISO dates."""


class Holidays:
    """A region or list of dates for all series, or a mapping from id to either."""

    def __init__(self, given: Any) -> None:
        self.by_id: dict[Hashable, Region] = {}
        self.common: Region = ()
        if isinstance(given, tuple) and given and all(isinstance(item, tuple) for item in given):
            given = dict(given)  # as saved
        if isinstance(given, Mapping):
            self.by_id = {id: _region(each) for id, each in given.items()}
        elif given is not None:
            self.common = _region(given)

    def __bool__(self) -> bool:
        return bool(self.by_id or self.common)

    @property
    def argument(self) -> Any:
        """What makes the same again, in a form that can be saved."""
        return tuple(self.by_id.items()) or self.common or None

    def count(self, ids: list[Hashable] | None, first: np.ndarray, stop: np.ndarray) -> np.ndarray:
        """The holidays with ``first <= day < stop``. Each is ``(rows, n)``, in days from 1970.

        ``ids`` has each row's, and is needed only if regions are given by id.
        """
        if ids is None:
            return _count(self.common, first, stop)
        found = np.zeros(first.shape, np.float32)
        codes, regions = pd.factorize(pd.Series([self.by_id.get(id, ()) for id in ids], dtype=object))
        for code, region in enumerate(regions):
            rows = codes == code
            found[rows] = _count(region, first[rows], stop[rows])
        return found


def _count(region: Region, first: np.ndarray, stop: np.ndarray) -> np.ndarray:
    earliest, latest = int(first.min()), int(stop.max())
    days = _days(region, earliest // 365 + 1970, latest // 365 + 1970)
    before = np.searchsorted(days, np.arange(earliest, latest + 1)).astype(np.float32)
    return before[stop - earliest] - before[first - earliest]


def _region(given: Any) -> Region:
    if isinstance(given, str):
        _days(given.upper(), 2024, 2024)
        return given.upper()
    dates = list(given) if isinstance(given, Iterable) else [given]
    try:
        if any(isinstance(date, int | float) for date in dates):
            raise ValueError("a number is not a date")
        parsed = [pd.to_datetime(date, format="ISO8601").date().isoformat() for date in dates]
    except (ValueError, TypeError) as error:
        raise ValueError(
            "holidays must be a region such as 'DE' or 'AU-VIC', a list of dates such as '2024-12-25', or a "
            f"mapping from id to either, not {given!r}."
        ) from error
    return tuple(sorted(set(parsed)))


@lru_cache(maxsize=1024)
def _days(region: Region, first_year: int, last_year: int) -> np.ndarray:
    """Sorted, and for at least a year more on each side."""
    dates: Iterable[Any] = region
    if isinstance(region, str):
        import holidays  # it takes a while to load

        country, _, subdivision = region.partition("-")
        years = range(first_year - 1, last_year + 2)
        try:
            dates = sorted(holidays.country_holidays(country, subdiv=subdivision or None, years=years))
        except NotImplementedError as error:
            raise ValueError(f"holidays={region!r} is no region such as 'DE' or 'AU-VIC': {error}.") from None
    return np.array(list(dates), "M8[D]").astype(np.int64)
