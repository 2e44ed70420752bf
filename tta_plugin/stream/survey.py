"""The start of a long warm-up: the base alone forecasts many early windows, and the experts learn once."""

import torch
from tqdm.auto import tqdm

from ..arrays import batches
from .batching import CutoffQueue
from .stream import Stream
from .warmup import Warmup

ROWS_PER_BATCH = 128


def survey(stream: Stream, warmup: Warmup) -> None:
    """The clocks stand at the replay's first cutoff, so what the replay scores is still unknown."""
    if not len(warmup.survey.requests):
        return
    store = stream.store
    cutoffs = CutoffQueue(stream, warmup.survey, warmup.bases)
    slots = cutoffs.slot_of(cutoffs.requests).unique()
    store.index.advance(slots, torch.full_like(slots, int(warmup.replay.requests.cutoff.min())))
    stream.start_series(slots)

    experts = [expert for expert in stream.experts if expert.task.warms_up]
    windows = cutoffs.windows(slice(None))
    with tqdm(total=len(windows), desc="Warm-up", unit="window", delay=1, leave=False, disable=None) as bar:
        for rows in batches(windows.group, ROWS_PER_BATCH):
            part = windows[rows]
            frozen = stream.frozen(part, warmup.bases.forecast(part))
            for expert in experts:
                expert.record(frozen.windows, part.cutoff, frozen.lineup)
            bar.update(len(part))
    for expert in experts:
        expert.learn()
