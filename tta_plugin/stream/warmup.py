"""Which past cutoffs are replayed: for a new series' warm-up, and for ``fit``."""

import math
from dataclasses import replace

import numpy as np

from ..arrays import NEVER
from ..data.panel import Panel, Requests
from .runner import Runner
from .scaling import MIN_OBSERVATIONS
from .stream import Stream

WARMUP_POINTS = 2**19
"""What the automatic warm-up spends: windows times series times context length times the base's cost."""
WARMUP_WINDOWS = (4, 64)
WARMUP_HORIZONS = 8
WARMUP_SHARE = 0.25
"""It spans so many horizons, but at most this share of the history: the experts study what lies before."""


def plan_warmup(
    stream: Stream, panel: Panel, newcomers: Requests, source: Runner
) -> tuple[Panel, Runner] | None:
    """The newcomers' past cutoffs and who forecasts them: ``source`` or, if it has none of them, the base."""
    warmup = stream.settings.warmup
    if not warmup or not stream.experts:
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
    for base in dict.fromkeys([source, stream.base]):
        past = base.recorded(blank, store.grid, first, cutoff - 1)  # these cost nothing to replay
        if past is None:
            past = base.rolling(blank, earliest, cutoff - stride, stride)
        elif warmup != "auto":
            past = past.some_requests(warmup, last=True)
        if len(past.requests):
            return past, base
    return None


def plan_fit(stream: Stream, panel: Panel, step: int | None) -> Panel:
    """The panel with requests throughout its new rows, by default about eight per horizon."""
    panel = panel.in_row_order()
    first, last = panel.span
    earliest = _earliest(first, last, stream.task.context_length)
    earliest = np.maximum(earliest, stream.store.ends(panel.keys) + 1)
    recorded = stream.base.recorded(panel, stream.store.grid, earliest, last)
    return recorded or stream.base.rolling(panel, earliest, last, step or max(1, stream.task.horizon // 8))


def _earliest(first: np.ndarray, cutoff: np.ndarray | int, context_length: int) -> np.ndarray:
    """The first cutoff worth replaying: with a full context or, failing that, half of the history."""
    return first - 1 + np.maximum(MIN_OBSERVATIONS, np.minimum(context_length, (cutoff - first + 1) // 2))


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


def _affordable(stream: Stream, lengths: np.ndarray) -> int:
    """The windows that the automatic warm-up replays for each of the series with these lengths."""
    points = np.minimum(lengths, stream.task.context_length).sum()
    cost = points * stream.base.cost_per_point(stream.store.covariates)
    windows = int(np.clip(WARMUP_POINTS // cost, *WARMUP_WINDOWS))
    # Latecomers inherit the pool's record, so they replay only their share.
    return max(2, windows * len(lengths) // (len(lengths) + len(stream.store.index.started)))
