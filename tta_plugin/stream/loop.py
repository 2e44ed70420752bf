"""The one loop, and the three ways into it: forecasting, replaying and fitting."""

from collections import deque
from dataclasses import replace

from ..arrays import NEVER
from ..data.panel import Panel
from .bases import Bases
from .batching import CutoffQueue
from .output import AdaptedForecast, Answers
from .stream import Stream
from .survey import survey
from .warmup import plan_fit, plan_warmup


def run(stream: Stream, cutoffs: CutoffQueue, live: bool) -> Answers:
    """Answer cutoffs in time order, until one needs preparing. Only ``live`` ones count in the report."""
    while cutoffs.is_routine():
        # 1. Reveal the actuals up to the next cutoff.
        slots = cutoffs.reveal()

        # 2. Learn from earlier windows, as far as they are revealed.
        stream.start_series(slots)
        stream.learn(cutoffs.step, expire=live)

        # 3. Forecast with the frozen base: this cutoff, and all up to the next time to learn.
        positions, frozen, batches = cutoffs.forecast()

        # 4. Propose a corrected forecast, once per expert.
        proposals = stream.propose(frozen, live)

        # 5. Guard: weigh the proposals against the base by their record.
        correction = stream.combiner.weigh(frozen, proposals)

        # 6. Calibrate, hold back what has lately lost, return to raw units, bound, and reconcile.
        for step in stream.chain:
            correction = step(frozen, correction)

        # 7. Record the forecast, to be scored and learned from when its actuals arrive.
        adapted = AdaptedForecast.of(frozen, correction)
        stream.record(frozen.windows, batches, correction.notes, adapted, live)
        yield positions, adapted.after(stream.task.lead_time)


def forecast(
    stream: Stream, panel: Panel, bases: Bases | None = None, samples: bool = False, afresh: bool = False
) -> Answers:
    """Answer the panel's requests, with frozen forecasts from ``bases``: by default, the stream's own.

    A repeated request gets the answer that it got before, unless ``afresh``.
    """
    bases = bases or stream.bases
    cutoffs = CutoffQueue(stream, panel, bases)
    while cutoffs:
        newcomers = cutoffs.admit()
        if len(newcomers) and (warmup := plan_warmup(stream, panel, newcomers, bases)):
            survey(stream, warmup)
            replay(stream, warmup.replay, warmup.bases)
            stream.hasten(cutoffs.step)
        if len(repeated := cutoffs.repeated()):
            cutoffs.reveal()
            if not afresh and (cached := _cached(stream, cutoffs, bases, samples)):
                yield cutoffs.skip(), cached.after(stream.task.lead_time)
                continue
            stream.withdraw(repeated, cutoffs.step)
        yield from run(stream, cutoffs, live=True)
    if (panel.requests.since == NEVER).all():  # one tick, whose series all count as reporting at its end
        stream.store.index["reported"][stream.store.tensor(cutoffs.slots[cutoffs.slots >= 0])] = True


def replay(stream: Stream, panel: Panel, bases: Bases) -> None:
    """Answer the panel's requests only to learn from them."""
    cutoffs = CutoffQueue(stream, panel, bases)
    while cutoffs:
        cutoffs.admit()
        deque(run(stream, cutoffs, live=False), maxlen=0)


def fit(stream: Stream, panel: Panel, step: int | None) -> None:
    """Replay whole series as prior knowledge, and learn from all of it at the end."""
    panel = plan_fit(stream, panel, step)
    replay(stream, panel, stream.bases)
    if len(panel.requests):
        last = int(panel.requests.cutoff.max())
        stream.hasten(last)
        stream.learn(last)
    stream.expiry.skip(stream.update(panel))


def _cached(stream: Stream, cutoffs: CutoffQueue, bases: Bases, samples: bool) -> AdaptedForecast | None:
    """The next moment's forecasts, if all were issued already from the same input."""
    windows = cutoffs.windows(cutoffs.moment)
    if not stream.cache.holds(windows):
        return None
    cached = stream.cache.recall(windows)
    if bases is stream.bases and not samples:
        return cached
    if bases is not stream.bases and bases.several:  # the cache knows only what the first one gave
        return None
    frozen = bases.forecast(windows)[0]
    if bases is not stream.bases and not stream.cache.came_from(windows.slot, frozen):
        return None
    return replace(cached, base_samples=frozen.samples)
