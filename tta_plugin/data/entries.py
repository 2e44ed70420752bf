"""GluonTS entries to a panel, and issued forecasts to GluonTS forecasts."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from gluonts.model.forecast import Forecast, QuantileForecast, SampleForecast

from ..arrays import NEVER
from .covariates import Covariates, CovariateValues, Releases, is_label_field
from .grid import Grid
from .layout import Layout
from .panel import Panel, Requests, SeriesKey

FIELDS = {
    "past": ("past_feat_dynamic_real",),
    "future": ("feat_dynamic_real",),
    "static": ("feat_static_real", "feat_static_cat"),
}
LABEL_FIELDS = {"past": ("past_feat_dynamic_cat",), "future": ("feat_dynamic_cat",), "static": ()}
"""Further fields, which are not among the rows that a base names for itself."""


@dataclass
class _Entry:
    id: Hashable
    item_id: Any
    start: pd.Period
    target: np.ndarray
    """``(channels, time)``, a view of the user's array."""
    multivariate: bool
    fields: Mapping[str, Any]
    first: int = 0
    phase: int = 0
    request: int = 0
    """The position of its first channel among the panel's requests."""
    length: int = 0
    """The steps that it spans, if its array is shorter."""

    @property
    def cutoff(self) -> int:
        return self.first + (self.length or self.target.shape[1]) - 1

    @property
    def kind(self) -> tuple[int, bool, int]:
        return len(self.target), self.multivariate, self.phase

    def covariates(self, kind: str, names: tuple[str, ...]) -> np.ndarray:
        """``(covariates, ...)``: the fields with these names, or else the usual fields of this kind."""
        parts = self._parts(kind, names)
        if (count := sum(map(len, parts))) != len(names):
            if kind == "static" and not count:  # a base may know them from its training
                return np.full(len(names), np.nan)
            raise ValueError(
                f"The base needs the {kind} covariates {list(names)}, as the rows of {FIELDS[kind][0]}, "
                f"but an entry of series {self.id!r} has {count}."
            )
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def has(self, kind: str, names: tuple[str, ...]) -> bool:
        parts = self._parts(kind, names)
        return sum(map(len, parts)) == len(names) and all(part.dtype.kind in "biuf" for part in parts)

    def _parts(self, kind: str, names: tuple[str, ...]) -> list[np.ndarray]:
        by_name = all(name in self.fields for name in names)
        usual = FIELDS[kind] + tuple(field for field in LABEL_FIELDS[kind] if f"{field}[0]" in names)
        found = [self.fields[name] for name in (names if by_name else usual) if name in self.fields]
        return [np.ravel(field) if kind == "static" else np.atleast_2d(field) for field in found]

    def between(self, first: int, last: int) -> np.ndarray:
        return self.target[:, first - self.first : max(first, last + 1) - self.first]

    def values_at(self, step: np.ndarray) -> np.ndarray:
        """``(channels, steps)``, NaN beyond its end."""
        held = step - self.first < self.target.shape[1]
        return np.where(held, self.target[:, (step - self.first) * held], np.nan)

    def differences(self, earlier: "_Entry") -> np.ndarray:
        """The steps that both entries hold, with different values."""
        first = max(self.first, earlier.first)
        new = self.between(first, earlier.cutoff)
        old = earlier.between(first, earlier.cutoff)
        if new.shape != old.shape:
            new, old = (each.values_at(np.arange(first, earlier.cutoff + 1)) for each in (self, earlier))
        if new.__array_interface__ == old.__array_interface__:  # rolling windows are views of one array
            return np.empty(0, dtype=np.int64)
        return first + np.flatnonzero(((new != old) & (np.isfinite(new) | np.isfinite(old))).any(0))


class Entries:
    """A GluonTS data set, read once. It yields ``panel``, and turns the answers back into forecasts."""

    layout = Layout()

    def __init__(self, dataset: Iterable[Mapping[str, Any]], grid: Grid | None) -> None:
        self.entries = [_read(index, entry) for index, entry in enumerate(dataset)]
        if not self.entries:
            return
        self.period_freqs = tuple(dict.fromkeys(entry.start.freq for entry in self.entries))
        grids = {*map(Grid.of, self.period_freqs), *([grid] if grid else [])}
        if len(grids) > 1:
            raise ValueError(f"A predictor serves one frequency, but got {sorted(map(str, grids))}.")
        self.grid = grids.pop()
        starts = list({entry.start: None for entry in self.entries})
        times = pd.DatetimeIndex([start.start_time for start in starts])
        places = dict(zip(starts, zip(*self.grid.locate(times), strict=True), strict=True))
        for entry in self.entries:
            entry.first, entry.phase = map(int, places[entry.start])
        self.series = self._by_series()
        self.panel = self._panel(self.series)

    def offered(self) -> Covariates:
        """The rows of the entries' covariate fields."""

        def rows(field: str) -> tuple[str, ...]:
            shaped = np.ravel if "static" in field else np.atleast_2d
            counts = {len(shaped(each.fields[field])) if field in each.fields else 0 for each in self.entries}
            return tuple(f"{field}[{row}]" for row in range(max(counts)))

        names = Covariates(**{kind: sum(map(rows, FIELDS[kind] + LABEL_FIELDS[kind]), ()) for kind in FIELDS})
        return replace(names, categorical=tuple(filter(is_label_field, names.names)))

    def further_columns(self, panel: Panel, first: Sequence[str]) -> Iterator[tuple[Hashable, pd.Series]]:
        """The covariates that come with this panel, with its rows."""
        if panel.covariates is None:
            return
        owner = panel.owners[panel.series]
        for name, releases in panel.covariates.dynamic.items():
            owners = np.arange(len(releases.offsets) - 1).repeat(np.diff(releases.offsets))
            values = pd.Series(releases.value).groupby([owners, releases.step]).last()
            yield name, values.reindex(pd.MultiIndex.from_arrays([owner, panel.step])).reset_index(drop=True)
        for name, values in panel.covariates.static.items():
            yield name, pd.Series(values[owner])

    def require_future(self, names: Covariates, horizon: int) -> None:
        for entry in self.entries if names.future else ():
            ahead = entry.covariates("future", names.future).shape[1] - entry.target.shape[1]
            if ahead < horizon:
                raise ValueError(
                    f"The covariates {list(names.future)} of series {entry.id!r} must run {horizon} steps "
                    f"past its target, not {ahead}."
                )

    def supplied(self, names: Covariates, horizon: int, optional: tuple[str, ...] = ()) -> Panel:
        """The panel, with these covariates; the ``optional`` ones only if each entry has them all."""
        for kind in FIELDS:
            own = getattr(names, kind)
            if not set(own).isdisjoint(optional) and not all(each.has(kind, own) for each in self.entries):
                names = replace(names, **{kind: tuple(name for name in own if name not in optional)})
        if not names.names:
            return self.panel
        dynamic = dict[str, Releases]()
        revises = self.panel.requests.revises.copy()
        for kind, own, lead in (("past", names.past, 0), ("future", names.future, horizon)):
            cells = []
            for owner, entries in enumerate(self.series if own else ()):
                parts = [_as_series(entry, entry.covariates(kind, own), lead) for entry in entries]
                previous = NEVER
                for part, step in _news(parts):
                    # What an earlier entry could have shown but did not is known from this cutoff only.
                    cutoff = part.cutoff - lead
                    late = step - lead <= previous
                    revises[part.request] |= late.any()
                    release = np.where(late, cutoff, step - lead)
                    cells.append((np.full(len(step), owner), release, step, part.values_at(step)))
                    previous = cutoff
            if cells:
                owners, releases, steps, values = (np.hstack(column) for column in zip(*cells, strict=True))
                dynamic |= {
                    name: Releases(len(self.series), owners, releases, steps, row)
                    for name, row in zip(own, values, strict=True)
                }
        static = [entries[0].covariates("static", names.static) for entries in self.series if names.static]
        given = CovariateValues(
            {entries[0].id: owner for owner, entries in enumerate(self.series)},
            dynamic,
            dict(zip(names.static, np.array(static, float).T, strict=True)),
        )
        return replace(self.panel, requests=replace(self.panel.requests, revises=revises), covariates=given)

    def forecasts(
        self, columns: Mapping[str, np.ndarray], levels: tuple[float, ...], lead_time: int
    ) -> Iterator[Forecast]:
        """One forecast per entry, in input order. ``columns`` have one row per request."""
        keys = ["mean", *map(str, levels)]
        sampled = "samples" in columns
        table = (
            columns["samples"]
            if sampled
            else np.concatenate([columns["mean"][..., None], columns["quantiles"]], 2)
        )
        labels = columns["status"].tolist()
        for entry in self.entries:
            rows = slice(entry.request, entry.request + len(entry.target))
            array = table[rows].T.copy()
            base = columns["base_mean"][rows].T.copy()
            status = labels[rows]
            info = (
                {"status": status, "base": base}
                if entry.multivariate
                else {"status": status[0], "base": base[:, 0]}
            )
            array = array if entry.multivariate else array[..., 0]
            start = entry.start + entry.target.shape[1] + lead_time
            if sampled:
                yield SampleForecast(array, start, item_id=entry.item_id, info=info)
            else:
                yield QuantileForecast(array, start, keys, item_id=entry.item_id, info=info)

    def _by_series(self) -> list[list[_Entry]]:
        """The entries of each series, in time order.

        An entry with no ``item_id`` belongs to the one before it if it continues that one.
        Such series are named by their position in the call.
        """
        series: dict[Hashable, list[_Entry]] = {}
        unnamed = 0
        previous = None
        for entry in self.entries:
            if entry.id is None:
                unnamed += previous is None or not _continues(entry, previous)
                entry.id = f"<entry {unnamed - 1}>"
                previous = entry
            series.setdefault(entry.id, []).append(entry)
        return [sorted(entries, key=lambda entry: (entry.cutoff, entry.first)) for entries in series.values()]

    def _panel(self, series: list[list[_Entry]]) -> Panel:
        keys: list[SeriesKey] = []
        phases = []
        counts = []
        steps = []
        values = []
        requests = list[tuple[int, ...]]()
        rows = 0
        for entries in series:
            head = entries[0]
            news = _news(entries)
            channels = len(head.target)
            length = sum(len(step) for _, step in news)
            begin = rows
            position = {}
            previous = NEVER
            for entry, step in news:
                position[entry.cutoff] = len(requests)
                revises = int(step[0] <= previous)
                since = previous
                previous = entry.cutoff
                for channel in range(channels):
                    first = begin + channel * length
                    requests.append(
                        (
                            len(keys) + channel,
                            entry.cutoff,
                            first,
                            first + len(step),
                            entry.target.shape[1],
                            revises,
                            since,
                        )
                    )
                begin += len(step)
            for entry in entries:
                entry.request = position[entry.cutoff]
            keys += [
                SeriesKey(head.id, channel if head.multivariate else None) for channel in range(channels)
            ]
            phases += [head.phase] * channels
            counts += [length] * channels
            steps.append(np.tile(np.concatenate([step for _, step in news]), channels))
            values.append(np.hstack([entry.values_at(step) for entry, step in news]).ravel())
            rows += channels * length
        panel = Panel.of_rows(
            keys,
            np.array(phases),
            np.array(counts),
            np.concatenate(steps),
            np.concatenate(values, dtype=float),
        )
        asked = Requests(*np.array(requests, dtype=np.int64).T)
        return replace(panel, requests=replace(asked, revises=asked.revises > 0))


def _news(entries: list[_Entry]) -> list[tuple[_Entry, np.ndarray]]:
    """One series' entry at each cutoff, with the steps that it adds or changes."""
    head = entries[0]
    news = [(head, np.arange(head.first, head.cutoff + 1))]
    for entry in entries[1:]:
        earlier = news[-1][0]
        if entry.kind != head.kind:
            raise ValueError(f"The entries of series {entry.id!r} differ in their channels or time grid.")
        changed = entry.differences(earlier)
        if entry.cutoff > earlier.cutoff:
            older = np.arange(entry.first, earlier.first)
            newer = np.arange(max(entry.first, earlier.cutoff + 1), entry.cutoff + 1)
            news.append((entry, np.concatenate([older, changed, newer])))
        elif len(changed):
            raise ValueError(
                f"Two entries with item_id {entry.id!r} end at the same time but hold different values. "
                "Give each series its own item_id."
            )
    return news


def _as_series(entry: _Entry, covariates: np.ndarray, lead: int) -> _Entry:
    """An entry's covariates as the channels of one that runs ``lead`` steps further."""
    length = entry.target.shape[1] + lead
    return replace(entry, target=covariates[:, :length], length=length)


def _continues(entry: _Entry, earlier: _Entry) -> bool:
    later = entry.cutoff > earlier.cutoff and entry.first >= earlier.first
    return entry.kind == earlier.kind and later and not len(entry.differences(earlier))


def _read(index: int, entry: Mapping[str, Any]) -> _Entry:
    if not isinstance(entry, Mapping) or not {"start", "target"} <= entry.keys():
        raise ValueError(
            f"Entry {index} must be a dict with 'start' and 'target'. For a GluonTS test set, pass "
            "test_data.input; for a data frame, use predict_df."
        )
    start = entry["start"]
    target = np.asarray(entry["target"])
    item_id = entry.get("item_id")
    if not isinstance(start, pd.Period):
        raise ValueError(f"The start of entry {index} must be a pandas Period, not {start!r}.")
    if target.ndim not in (1, 2) or not target.size:
        raise ValueError(
            f"The target of entry {index} must be (time,) or (channels, time), not {target.shape}."
        )
    if target.dtype.kind != "f":
        target = target.astype(float)
    id = item_id.item() if isinstance(item_id, np.generic) else item_id
    return _Entry(id, item_id, start, np.atleast_2d(target), target.ndim == 2, entry)
