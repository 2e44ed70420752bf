"""Time and memory as panels grow. Each row runs in a process of its own."""

import re
import resource
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from gluonts.dataset.split import split
from gluonts.ev import metrics
from gluonts.model import evaluate_model

from tta_plugin import TTAPredictor, backtest
from tta_plugin.arrays import DECILES
from tta_plugin.distributed import OnRay, ShardedPredictor

from . import bases, data, tasks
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
    """The first call and 12 ticks on 2,000 series with Chronos-Bolt tiny, at one thread a process."""
    torch.set_num_threads(1)
    job = Job(2000, 600, 12, 1)
    pipeline = bases.pipeline("chronos-bolt-tiny")
    arguments = {"prediction_length": job.horizon, "context_length": job.context_length, "warmup": 0}
    sharded = partial(ShardedPredictor, pipeline, shards=2, **arguments)
    sharded().predict_df(Job(8, 600, 1, 1).rows())  # the workers start, and import the libraries
    for label, make in (
        ("One process", partial(job.predictor, pipeline)),
        ("Two shards", sharded),
        ("Two replicas of the base", lambda: job.predictor(OnRay(pipeline, 2))),
    ):
        predictor = make()
        first, *ticks = (
            timed(predictor.predict_df, job.rows(*ends))[0] for ends in pairwise([0, 600, *job.ends])
        )
        yield label, {"First call, s": first, "Mean tick, s": f"{np.mean(ticks):.2f}"}


def pools() -> Rows:
    """The gain in loss over Chronos-Bolt tiny with one pool and two shards, on tasks with many series."""
    pipeline = bases.pipeline("chronos-bolt-tiny")
    for name in ("dominick_oj_1W", "hospital_1M", "m3_1M", "aus_retail_1M", "aus_tourism_1Q"):
        task = tasks.load(name)
        arguments = {"prediction_length": task.horizon, "future_covariates": task.future_covariates}
        options = {"n_windows": task.windows, "step": task.step, "metric": "sql"}
        results = {
            "One pool": backtest(TTAPredictor(pipeline, **arguments), task.df, **options),
            "Two shards": ShardedPredictor(pipeline, shards=2, **arguments).backtest(task.df, **options),
        }
        yield name, {label: result.summary["gain"]["adapted"] for label, result in results.items()}


def shards() -> Rows:
    """200,000 series of 2,000 steps from a parquet folder, in 40 shards, with the seasonal-naive base."""
    job = Job(2000, 2000, 1, 1)
    with tempfile.TemporaryDirectory() as folder:
        for name, rows in (("past", job.rows(0, 2000)), ("tick", job.rows(2000, 2001))):
            Path(folder, name).mkdir()
            for part in range(100):
                rows.assign(unique_id=rows["unique_id"] + part * job.series).to_parquet(
                    f"{folder}/{name}/{part}"
                )
        predictor = ShardedPredictor("seasonal-naive", shards=40, prediction_length=job.horizon, warmup=0)
        for label, call, path in (
            ("First call", predictor.predict_df, "past"),
            ("A tick", predictor.predict_df, "tick"),
            ("Save", predictor.save, "state"),
        ):
            yield (
                label,
                {
                    "Seconds": timed(call, Path(folder, path))[0],
                    "Largest process so far, GB": _largest_peak(),
                },
            )


def _largest_peak() -> float:
    """Of this process and all that Ray has started, as Linux gives it."""
    driver = psutil.Process()
    statuses = (
        Path(f"/proc/{each.pid}/status").read_text() for each in (driver, *driver.children(recursive=True))
    )
    return (
        max(int(found[1]) for text in statuses if (found := re.search(r"VmHWM:\s+(\d+)", text))) * 1024 / 1e9
    )


def saving() -> Rows:
    """A tick on 1,000 series with Chronos-Bolt tiny and a full history, with its load and save."""
    job = Job(1000, 17_000, 3, 1)
    pipeline = bases.pipeline("chronos-bolt-tiny")
    with tempfile.TemporaryDirectory() as folder:
        predictor = job.predictor(pipeline)
        predictor.predict_df(job.rows(0, job.history))
        predictor.save(folder)
        for end in job.ends:
            before = set(Path(folder).iterdir())
            loading, predictor = timed(TTAPredictor.load, folder, pipeline)
            tick = timed(predictor.predict_df, job.rows(end - 1, end))[0]
            stored = loading + timed(predictor.save, folder)[0]
            sizes = {path: path.stat().st_size / 1e6 for path in Path(folder).iterdir()}
            row = {"Tick, s": tick, "Load and save, s": f"{stored:.2f}", "Ratio": f"{stored / tick:.2f}"}
            written = sum(size for path, size in sizes.items() if path not in before)
            yield (
                f"Tick {end - job.history}",
                row | {"State, MB": sum(sizes.values()), "Written, MB": written},
            )


if __name__ == "__main__":
    tables = (ticks, panels, age, weather, scoring, ray, pools, shards, saving)
    show(table_parser(__doc__, *tables).parse_args().table())
