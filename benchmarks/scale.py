"""Time and memory as panels grow. Each row runs in a process of its own."""

import argparse
import resource
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import numpy as np
import torch
from gluonts.dataset.split import split
from gluonts.ev import metrics
from gluonts.model import evaluate_model

from tta_plugin import TTAPredictor, backtest
from tta_plugin.arrays import DECILES

from . import bases, data
from .common import show
from .speed import CONTEXT, HORIZON, Waves, timed

Rows = Iterator[tuple[str, dict]]


def apart(measure: Callable[..., dict], *arguments: Any) -> dict:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_with_peak, measure, *arguments).result()


def _with_peak(measure: Callable[..., dict], *arguments: Any) -> dict:
    return measure(*arguments) | {"Peak, GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6}


def _ticks(series: int, history: int, count: int, step: int) -> dict:
    panel = Waves(series, history + count * step)
    predictor = TTAPredictor(lambda x: x[:, -HORIZON:], context_length=CONTEXT, warmup=0)
    first = timed(predictor.predict_df, panel.rows(0, history))[0]
    ticks = [panel.rows(end - step, end) for end in history + step * np.arange(1, count + 1)]
    tick = np.mean([timed(predictor.predict_df, rows)[0] for rows in ticks])
    with tempfile.TemporaryDirectory() as folder:
        stored = timed(predictor.save, folder)[0]
        base, predictor = predictor.base, None
        stored += timed(TTAPredictor.load, folder, base)[0]
    return {"First call, s": first, "Tick, s": f"{tick:.2f}", "Save and load, s": stored}


def ticks() -> Rows:
    """``predict_df`` with a base that costs nothing, over 48 steps, which include every kind of refit."""
    for series, history, count in ((1000, 600, 48), (1000, 16_384, 48), (1000, 600, 2), (10_000, 600, 2)):
        label = f"{series:,} series of {history:,}, ticks {48 // count} apart"
        yield label, apart(_ticks, series, history, count, 48 // count)


def scoring() -> Rows:
    """Windows a second with the seasonal-naive base, on Weather; GluonTS gets the last 100 cutoffs only."""
    entries = data.standard("Weather").entries()
    wanted = [metrics.MSE(), metrics.MAE(), metrics.MASE(), metrics.MeanWeightedSumQuantileLoss(DECILES)]
    for horizon in (96, 720):
        new = partial(TTAPredictor, "seasonal-naive", "none", prediction_length=horizon)
        test_data = split(entries, offset=-horizon - 99)[1].generate_instances(horizon, 100, distance=1)
        theirs, found = timed(evaluate_model, new(), test_data=test_data, metrics=wanted)
        ours = 5000 / timed(backtest, new(), entries, n_windows=5000, step=1, progress=False)[0]
        theirs = 100 / theirs
        same = backtest(new(), entries, n_windows=100, step=1, progress=False).metrics.iloc[0, :4]
        np.testing.assert_allclose(same, found.iloc[0], rtol=1e-5)
        rates = {"backtest": ours * len(entries), "evaluate_model": theirs * len(entries)}
        yield (
            f"H={horizon}",
            {name: f"{rate:,.0f}" for name, rate in rates.items()} | {"Ratio": ours / theirs},
        )


def ray() -> Rows:
    """One tick on 2,000 series with Chronos-Bolt tiny, at one thread a process."""
    from tta_plugin.distributed import OnRay

    torch.set_num_threads(1)
    panel, pipeline, means = Waves(2000, 602), bases.pipeline("chronos-bolt-tiny"), []
    for label, make in (("One process", lambda: pipeline), ("Two workers", partial(OnRay, pipeline, 2))):
        predictor = TTAPredictor(make(), prediction_length=HORIZON, context_length=CONTEXT, warmup=0)
        means.append(predictor.predict_df(panel.rows(0, 601))["mean"])
        np.testing.assert_allclose(means[-1], means[0], rtol=1e-6)
        yield label, {"Seconds": timed(predictor.predict_df, panel.rows(601, 602))[0]}


if __name__ == "__main__":
    tables = {table.__name__: table for table in (ticks, scoring, ray)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=list(tables))
    show(tables[parser.parse_args().table]())
