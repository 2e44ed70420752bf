"""What a panel must meet before the loop sees it. Each check raises a ``ValueError`` that names the cause."""

from typing import Any

import numpy as np
from scipy import sparse

from ..arrays import NEVER, first_true
from ..config import LARGEST_STATE_GB, MOST_SERIES, require_count
from ..data.columns import some
from ..data.grid import zone_name
from ..data.hierarchy import Hierarchy
from ..data.panel import Panel, Requests, SeriesKey
from ..notices import warn
from .buffer import SLACK
from .catalog import BaseCatalog
from .store import SeriesStore
from .stream import Stream

LONE_LEAP = (27, 24)
COMMON_LEAP = (330, 3)
"""In days and in steps: how far a few last rows may leap ahead if most series stay behind, and if not."""
CHECKED_STEPS = 24
ROUNDING = 0.02
"""A total must be the sum of its members, within this share, in most of so many steps."""


def check_rows(stream: Stream, panel: Panel, zone: Any) -> None:
    """Refuse rows that cannot continue those held, or that would not fit. Notes the first rows' zone."""
    if not len(panel.step):
        return
    store = stream.store
    name = None if zone is None else zone_name(zone)
    if not len(store.index):
        store.zone = name
    elif (store.zone is None) != (name is None):
        raise ValueError(
            f"Earlier times had {store.zone or 'no time zone'}, but these have {name or 'none'}. "
            + (
                f"If they are on that clock too, pass timezone={store.zone!r}."
                if store.zone
                else "Leave it out."
            )
        )
    slots = store.index.find(panel.keys)
    phases = np.append(store.index.peek("phase").cpu().numpy(), -1)[slots]
    if (series := first_true((phases >= 0) & (phases != panel.phase))) is not None:
        raise ValueError(
            f"The new times of series {panel.keys[series].id!r} are off the grid of its earlier ones. "
            f"If they jitter, pass freq={store.grid.freq!r}."
        )
    ends = np.append(store.history.peek("end").cpu().numpy(), NEVER)[slots]
    _check_gaps(store, panel, ends, stream.settings.max_gap)
    _check_size(stream, panel, slots, ends)


def check_requests(stream: Stream, panel: Panel, needs_future: bool, optional: tuple[str, ...] = ()) -> None:
    """Refuse to forecast what a series has already revealed, or without the covariates ahead.

    For an ``optional`` covariate it only warns.
    """
    store = stream.store
    asked = panel.requests
    behind = store.ends(panel.keys)[asked.series] - asked.cutoff
    if (request := first_true(behind > 0)) is not None:
        raise ValueError(
            f"Series {panel.keys[asked.series[request]].id!r} is asked for a forecast from "
            f"{behind[request]} steps before its latest value, which this predictor has already seen. "
            "Call reset() or use a new predictor to go back in time, or update() to revise past values."
        )
    if stream.reconciler is not None:
        _check_hierarchy(stream.reconciler.hierarchy, store, panel)
    runners = stream.bases.runners.values() if needs_future else ()
    read = tuple(name for each in runners for name in BaseCatalog(store, each.backbone).covariates.future)
    if needs_future and any(expert.adapter.reads_covariates for expert in stream.experts):
        read = store.kept.future
    for name in read:
        short = _lacks_steps(store, panel, name, stream.task.horizon)
        if (request := first_true(short)) is not None:
            id = panel.keys[asked.series[request]].id
            lack = f"the covariate {name!r} of series {id!r} for each of the next {stream.task.horizon} steps"
            if name not in optional:
                raise ValueError(f"The predictor needs {lack}: pass it in future_df.")
            warn(f"The adapters do less without {lack}: pass it in future_df.")


def _check_hierarchy(hierarchy: Hierarchy, store: SeriesStore, panel: Panel) -> None:
    places = hierarchy.places(panel.keys)
    if (places < 0).all() and (hierarchy.places([key for key in store.index.keys if key]) < 0).all():
        raise ValueError(
            f"The hierarchy names {some(hierarchy.ids)}, "
            f"but the series are {some([key.id for key in panel.keys])}."
        )
    asked = panel.requests[places[panel.requests.series] >= 0]
    if len(asked):
        _check_members(hierarchy, places, asked)
        _check_sums(hierarchy, places, store, panel, int(asked.cutoff.min()))


def _check_members(hierarchy: Hierarchy, places: np.ndarray, asked: Requests) -> None:
    """Warn of a total that is forecast without all its members."""
    moment = np.unique(asked.cutoff, return_inverse=True)[1]
    present = sparse.csr_array(
        (np.ones(len(asked)), (places[asked.series], moment)), (len(hierarchy.ids), moment.max() + 1)
    )
    totals = present[: hierarchy.totals]
    members = totals * (hierarchy.sums @ present[hierarchy.totals :])
    if (total := first_true(members.sum(1) < totals.sum(1) * hierarchy.sums.sum(1))) is not None:
        warn(
            f"The total {hierarchy.ids[total]!r} is forecast without some of its members, "
            "which are absent or end at another time. The others need not add up to it."
        )


def _check_sums(
    hierarchy: Hierarchy, places: np.ndarray, store: SeriesStore, panel: Panel, cutoff: int
) -> None:
    """Refuse a new total that was not the sum of its members in the last steps up to the cutoff."""
    age = cutoff - panel.step
    rows = np.flatnonzero((age >= 0) & (age < CHECKED_STEPS) & (places[panel.series] >= 0))
    values = np.full((len(hierarchy.ids), CHECKED_STEPS), np.nan)
    values[places[panel.series[rows]], age[rows]] = panel.value[rows]
    sums = hierarchy.sums @ values[hierarchy.totals :]
    sizes = hierarchy.sums @ np.abs(values[hierarchy.totals :])
    misses = np.abs(values[: hierarchy.totals] - sums)
    compared = (~np.isnan(misses)).sum(1)
    unlike = (compared >= 3) & (2 * (misses > ROUNDING * sizes).sum(1) > compared)
    keys = [SeriesKey(id) for id in hierarchy.ids[: hierarchy.totals]]
    is_new = store.by_key(store.index.peek("started"), keys, False) == 0
    if (total := first_true(unlike & is_new)) is not None:
        step = np.nanargmax(misses[total])
        raise ValueError(
            f"The total {hierarchy.ids[total]!r} is not the sum of its members: "
            f"it has {values[total, step]:.6g} "
            f"where they add up to {sums[total, step]:.6g}. Is a member missing from the hierarchy?"
        )


def _lacks_steps(store: SeriesStore, panel: Panel, name: str, horizon: int) -> np.ndarray:
    """For each request: whether a step of its horizon is neither held of this covariate, nor has a row."""
    asked = panel.requests
    held = store.by_key(store.buffers[name].peek("end"), panel.keys, NEVER)[asked.series].clip(asked.cutoff)
    lacking = asked.cutoff + horizon - held
    releases = None if panel.covariates is None else panel.covariates.dynamic.get(name)
    if releases is not None:
        owner = panel.owners[asked.series]
        begin, end = (releases.rows_through(owner.clip(0), each) for each in (held - horizon, asked.cutoff))
        lacking -= (end - begin).clip(0) * (owner >= 0)
    return np.asarray(lacking > 0)


def _check_gaps(store: SeriesStore, panel: Panel, ends: np.ndarray, max_gap: int | None) -> None:
    filled = panel.counts > 0
    first = panel.span[0]
    jump = np.diff(panel.step, prepend=0)
    jump[panel.offsets[:-1][filled]] = (first - np.where(ends == NEVER, first, ends))[filled]
    limit = max_gap or store.grid.longest_gap
    row = first_true(jump > limit)
    reason = f"more than {limit:,} steps"
    if row is None and max_gap is None:
        row = _stray_row(store, panel, jump, ends)
        reason = "far ahead of all other rows"
    if row is not None:
        series = panel.series[row]
        times = store.grid.stamps(panel.step[row] - [jump[row], 0], panel.phase[[series] * 2], store.zone)
        raise ValueError(
            f"Series {panel.keys[series].id!r} jumps from {times[0]} to {times[1]}, {reason}. "
            f"Is a time mistyped? If not, pass max_gap={jump[row]}."
        )


def _stray_row(store: SeriesStore, panel: Panel, jump: np.ndarray, ends: np.ndarray) -> int | None:
    """A row that leaps ahead of everything, with hardly any after it. Its series could never come back."""

    def steps(days: int, least: int) -> int:
        return store.history.length if store.grid.unit == "integer" else max(least, store.grid.steps_in(days))

    rows = np.flatnonzero(jump >= min(steps(*LONE_LEAP), steps(*COMMON_LEAP)))
    if not len(rows):
        return None
    series = panel.series[rows]
    few = panel.offsets[series + 1] - rows <= max(3, store.grid.steps_in(1))
    suspect = few & (panel.step[rows] > ends[series])
    rows = rows[suspect]
    series = series[suspect]
    settled = panel.span[1].copy()
    np.minimum.at(settled, series, panel.step[rows] - jump[rows])
    rest = max(settled.max(), store.history.peek("end").cpu().numpy().max(initial=NEVER))
    alone = 2 * len(set(series)) <= (panel.counts > 0).sum()
    limit = min(steps(*LONE_LEAP), steps(*COMMON_LEAP)) if alone else steps(*COMMON_LEAP)
    stray = first_true(panel.step[rows] - rest >= limit)
    return None if stray is None else int(rows[stray])


def _check_size(stream: Stream, panel: Panel, slots: np.ndarray, ends: np.ndarray) -> None:
    store = stream.store
    series = len(store.index) + int((slots < 0).sum())
    require_count("The number of series", series, most=MOST_SERIES)
    first, last = panel.span
    added = np.where(ends == NEVER, last - first + 1, last - ends).clip(0, store.history.length + SLACK)
    held = (store.history.peek("room").cpu().numpy().sum() + added.sum()).item()
    steps = min(held, series * (store.history.length + SLACK))
    size = series * stream.bytes_per_series + 8 * steps * (1 + len(store.buffers))
    require_count(f"The state of {series:,} series in GB", size // 10**9, least=0, most=LARGEST_STATE_GB)
