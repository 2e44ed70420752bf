"""Time and memory as panels grow. Each row runs in a process of its own."""

import resource
import tempfile
from collections.abc import Callable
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
from .common import Rows, run, show, table_parser, timed
from .jobs import Job


def apart(measure: Callable[..., dict], *arguments: Any) -> dict:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_with_peak, measure, *arguments).result()


def _with_peak(measure: Callable[..., dict], *arguments: Any) -> dict:
    return measure(*arguments) | {"Peak, GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9}


def _ticks(job: Job) -> dict:
    predictor = job.predictor(lambda context: context[:, -job.horizon :])
    first = timed(predictor.predict_df, job.rows(0, job.history))[0]
    ticks = [timed(predictor.predict_df, job.rows(end - job.step, end))[0] for end in job.ends]
    with tempfile.TemporaryDirectory() as folder:
        stored = timed(predictor.save, folder)[0]
        base, predictor = predictor.base, None
        stored += timed(TTAPredictor.load, folder, base)[0]
    seconds = {"Mean tick, s": np.mean(ticks), "Slowest, s": max(ticks), "Save and load, s": stored}
    return {"First call, s": first} | {name: f"{time:.2f}" for name, time in seconds.items()}


def ticks() -> Rows:
    """``predict_df`` with a base that costs nothing, over two periods of every kind of refit."""
    for job in (
        Job(1000, 600, 98, 1),
        Job(1000, 4000, 98, 1),
        Job(1000, 16_384, 98, 1),
        Job(1000, 600, 6, 24),
    ):
        yield str(job), apart(_ticks, job)


def panels() -> Rows:
    """The same for ever more series, over one such period."""
    for job in (Job(series, 600, 50, 1) for series in (1000, 10_000, 100_000)):
        yield str(job), apart(_ticks, job)


def age() -> Rows:
    """The mean tick on 10 series whose history is full, as the stream grows older."""
    job = Job(10, 16_384, 5000, 1)
    predictor = job.predictor("seasonal-naive")
    predictor.predict_df(job.rows(0, job.history))
    for ends in job.ends.reshape(5, -1):
        seconds = np.mean([timed(predictor.predict_df, job.rows(end - 1, end))[0] for end in ends])
        yield f"To tick {ends[-1] - job.history:,}", {"Tick, ms": 1000 * seconds}


def _weather(adapter: str) -> dict:
    panel = data.standard("Weather")
    return {"Seconds": run(panel, bases.load("ols", panel, 96, 720), adapter, 720, 1)["seconds"]}


def weather() -> Rows:
    """``backtest`` on OLS at every step of Weather's test split, at H=720."""
    for adapter in ("none", "blend", "dbcm"):
        yield adapter, apart(_weather, adapter)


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
    job, pipeline, means = Job(2000, 601, 1, 1), bases.pipeline("chronos-bolt-tiny"), []
    for label, make in (("One process", lambda: pipeline), ("Two workers", partial(OnRay, pipeline, 2))):
        predictor = job.predictor(make())
        means.append(predictor.predict_df(job.rows(0, 601))["mean"])
        np.testing.assert_allclose(means[-1], means[0], rtol=1e-6)
        yield label, {"Seconds": timed(predictor.predict_df, job.rows(601, 602))[0]}


if __name__ == "__main__":
    show(table_parser(__doc__, ticks, panels, age, weather, scoring, ray).parse_args().table())
