"""Which past cutoffs are replayed: for a new series' warm-up, and for ``fit``."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..arrays import NEVER
from ..data.panel import Panel, Requests
from .bases import Bases
from .memory import capacity_for
from .scaling import MIN_OBSERVATIONS
from .stream import Stream

WARMUP_POINTS = 2**19
"""What the automatic warm-up spends: windows times series times context length times the base's cost."""
WARMUP_WINDOWS = (4, 64)
WARMUP_HORIZONS = 8
WARMUP_SHARE = 0.25
"""It spans so many horizons, but at most this share of the history: the experts study what lies before."""
SURVEY_CONTEXT = 256
SURVEY_SHARE = 1 / 3
"""A survey goes back until the base would be shown only so many steps, or this share of a short history."""


class Warmup(NamedTuple):
    """Past cutoffs of some new series, and the bases that forecast them."""

    survey: Panel
    """Many early ones, which only teach the experts that ask for them."""
    replay: Panel
    """The latest, which go through the whole loop and give the guard its first record."""
    bases: Bases


def plan_warmup(stream: Stream, panel: Panel, newcomers: Requests, source: Bases) -> Warmup | None:
    """The newcomers' past cutoffs and who forecasts them: ``source`` or, failing that, the stream's own."""
    warmup = stream.settings.warmup
    if not warmup or not stream.adapts:
        return None
    store = stream.store
    keys = [panel.keys[index] for index in newcomers.series]
    slot = store.tensor(store.index.find(keys))
    cutoff = np.full(len(keys), newcomers.cutoff[0])
    first = store.history.oldest(slot, store.history.peek("end")[slot]).cpu().numpy()
    earliest, stride = _range(stream, first, int(cutoff[0]))
    store.index["known"][slot] = NEVER  # an update may have moved their clocks
    blank = replace(panel.take(newcomers.series[:0]), covariates=None)
    blank = blank.with_series(keys, panel.phase[newcomers.series])
    for bases in dict.fromkeys([source, stream.bases]):
        past = bases.recorded(blank, store.grid, first, cutoff - 1)  # these cost nothing to replay
        if past is None and (plan := _with_survey(stream, blank, first, int(cutoff[0]), bases)):
            return plan
        if past is None:
            past = bases.rolling(blank, earliest, cutoff - stride, stride)
        elif warmup != "auto":
            past = past.some_requests(warmup, last=True)
        elif bases.any_live:  # then they cost what the other bases do
            past = past.some_requests(_affordable(stream, cutoff - first + 1), last=True)
        if len(past.requests):
            return Warmup(blank, past, bases)
    return None


def plan_fit(stream: Stream, panel: Panel, step: int | None) -> Panel:
    """The panel with requests throughout its new rows, by default about eight per horizon."""
    panel = panel.in_row_order()
    first, last = panel.span
    earliest = _earliest(first, last, stream.task.context_length)
    earliest = np.maximum(earliest, stream.store.ends(panel.keys) + 1)
    recorded = stream.bases.recorded(panel, stream.store.grid, earliest, last)
    return recorded or stream.bases.rolling(panel, earliest, last, step or max(1, stream.task.horizon // 8))


def _earliest(
    first: np.ndarray, cutoff: np.ndarray | int, context_length: int, share: float = 0.5
) -> np.ndarray:
    """The first cutoff worth replaying: with a full context or, failing that, this share of the history."""
    shown = np.minimum(context_length, (share * (cutoff - first + 1)).astype(np.int64))
    return first - 1 + np.maximum(MIN_OBSERVATIONS, shown)


def _range(stream: Stream, first: np.ndarray, cutoff: int) -> tuple[np.ndarray, int]:
    """For series that join at this cutoff: each one's earliest replayed cutoff, and the stride."""
    horizon = stream.task.horizon
    earliest = _earliest(first, cutoff, stream.task.context_length)
    wanted = stream.settings.warmup
    windows = _affordable(stream, cutoff - first + 1) if wanted == "auto" else wanted
    span = min(max(WARMUP_HORIZONS * horizon, 4 * windows), float(np.median(cutoff - earliest)))
    if wanted == "auto":
        span = min(span, windows * horizon, WARMUP_SHARE * float(np.median(cutoff - first)))
        windows = min(windows, max(2, int(span)))
    stride = max(1, math.floor(span / windows))
    return np.maximum(earliest, cutoff - windows * stride), stride


def _affordable(
    stream: Stream, lengths: np.ndarray, points: int = WARMUP_POINTS, limits: tuple[int, int] = WARMUP_WINDOWS
) -> int:
    """How many windows these ``points`` buy for each of the series with these lengths, within ``limits``."""
    cost = stream.bases.cost(lengths, len(stream.task.dynamic_covariates))
    windows = int(np.clip(points // (len(lengths) * cost), *limits))
    # Latecomers inherit what the pool has learned, so they replay only their share.
    return max(2, windows * len(lengths) // (len(lengths) + len(stream.store.index.started)))


def _with_survey(stream: Stream, blank: Panel, first: np.ndarray, cutoff: int, bases: Bases) -> Warmup | None:
    """If an expert asks for more windows than the usual warm-up has: all that its ``warmup_points`` buy."""
    task = stream.task
    points = max((each.adapter.warmup_points * each.task.warms_up for each in stream.experts), default=0)
    if not points or stream.settings.warmup != "auto":
        return None
    lengths = cutoff - first + 1
    usual = _affordable(stream, lengths)
    count = _affordable(stream, lengths, points, (0, capacity_for(task.horizon) // len(first)))
    if count <= usual:
        return None
    earliest = _earliest(first, cutoff, min(task.context_length, SURVEY_CONTEXT), SURVEY_SHARE)
    if bases.start_together:
        earliest = np.full_like(earliest, earliest.max())
    steps = cutoff - _ages(count, cutoff - int(np.median(earliest)), task.horizon, task.season)[::-1]
    series, place = np.nonzero(steps >= earliest[:, None])
    if len(steps) <= usual or not len(series):
        return None
    # The replay takes the usual number of the latest cutoffs, and the survey all before them.
    replayed = np.sum(steps >= cutoff - WARMUP_SHARE * np.median(lengths)).clip(2, usual)
    late = place >= len(steps) - replayed
    survey, replay = (blank.asking(series[rows], steps[place[rows]]) for rows in (~late, late))
    return Warmup(survey, replay, bases)


def _ages(count: int, span: int, horizon: int, season: int) -> np.ndarray:
    """Up to ``count`` distances back from the first forecast, ascending and at most ``span``.

    Forecasts tend to recur at one time of day or week, and a base's errors depend on that time. So half of
    the windows lie at the phases that whole horizons lead to, and the others visit every phase.
    """
    if count >= span:
        return np.arange(1, span + 1)
    phase = math.gcd(horizon, season)
    longest = max(phase, horizon // 2)
    stride = min(longest, 2 * span // count)
    stride = phase * max(1, stride // phase)
    in_phase = np.arange(stride, span + 1, stride)[: count // 2]

    remaining = count - len(in_phase)
    stride = max(1, min(longest, span // (remaining + 1)))
    while math.gcd(stride, season) > 1:
        stride -= 1
    others = np.setdiff1d(np.arange(stride, span + 1, stride), in_phase)[:remaining]
    return np.union1d(in_phase, others)
