"""What adapting costs, side by side with the bare base and with the literal Algorithm 1."""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch

from tta_plugin import TTAPredictor
from tta_plugin.adapters import PRESETS
from tta_plugin.diagnostics.wording import percent_gain

from . import bases, data, tasks
from .common import PUBLISHED, Rows, run, show, table_parser, timed
from .jobs import Job
from .libraries import LIBRARIES
from .literal import algorithm_1
from .networks import by_channel

BOLT = "chronos-bolt-tiny"
OVERHEAD = (
    (BOLT, "predict", Job(7, 8000, 200, 1)),
    (BOLT, "backtest", Job(7, 8000, 200, 1)),
    (BOLT, "backtest", Job(50, 2000, 48, 1)),
    (BOLT, "backtest", Job(7, 8000, 100, 24)),
    (BOLT, "backtest", Job(100, 2000, 16, 24)),
    (BOLT, "predict_df", Job(10, 2000, 100, 1)),
    (BOLT, "predict_df", Job(100, 2000, 24, 1)),
    ("chronos-2", "backtest", Job(8, 2000, 16, 24)),
    ("chronos-2", "predict_df", Job(8, 2000, 16, 1)),
)
SIZES = {"small": Job(3, 1500, 100, 5, 48, 336), "large": Job(300, 1000, 20, 7, 48, 336)}


def fastest(jobs: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Each job's least time. They take turns, so that a busy spell slows all alike."""
    times = [[timed(job)[0] for job in jobs.values()] for _ in range(rounds)]
    return dict(zip(jobs, np.min(times, 0).tolist(), strict=True))


def _ratios(seconds: dict[str, float]) -> dict[str, Any]:
    (name, bare), *others = seconds.items()
    return {f"{name}, s": f"{bare:.2f}"} | {other: f"{time / bare:.2f}" for other, time in others}


def _bare(base: str, job: Job, call_by_call: bool) -> Callable[[], Any]:
    """The pipeline on arrays that are ready, in batches of the size that suits the device."""
    contexts, size = (
        torch.tensor(job.contexts()),
        2048 if torch.cuda.is_available() else 2**15 // job.context_length,
    )
    batches = [
        batch
        for call in (contexts if call_by_call else [contexts.flatten(0, 1)])
        for batch in call.split(size)
    ]
    predict = partial(bases.pipeline(base).predict_quantiles, prediction_length=job.horizon)
    return lambda: [predict(batch[:, None] if base == "chronos-2" else batch) for batch in batches]


def _new(job: Job, interface: str, base: Any, adapter: str, **options: Any) -> Callable[[], Any]:
    through = job.through(interface)
    return lambda: through(job.predictor(base, adapter, **options))


def overhead(args: argparse.Namespace) -> Rows:
    """A new predictor's time over that of the bare pipeline's batched call on the same windows."""
    for base, interface, job in OVERHEAD:
        if base in args.bases:
            adapters = ("none", "blend", "dbcm")[: 3 if base == BOLT and job.step == 1 else 2]
            jobs = {name: _new(job, interface, bases.pipeline(base), name) for name in adapters}
            seconds = fastest({"Bare": _bare(base, job, interface == "predict_df")} | jobs, args.rounds)
            row = _ratios(seconds)
            yield f"{base}, `{interface}`, {job}", row | {"dbcm": row.get("dbcm", "")}


def warmup(args: argparse.Namespace) -> Rows:
    """The first call on Chronos-Bolt tiny, in bare calls on the same series."""
    for job in (Job(1, 8000, 1, 1), Job(16, 8000, 1, 1), Job(200, 2000, 1, 1)):
        jobs = {
            f"`warmup={choice!r}`": _new(job, "predict_df", bases.pipeline(BOLT), "blend", warmup=choice)
            for choice in (0, "auto")
        }
        seconds = fastest({"Bare call": _bare(BOLT, job, True)} | jobs, args.rounds)
        yield (
            f"{job.series} series of {job.history:,}",
            {f"{name}, s": f"{time:.2f}" for name, time in seconds.items()},
        )


def steady(args: argparse.Namespace) -> Rows:
    """Ticks after the first call on Chronos-Bolt tiny, training included, in turns with bare calls."""
    pipeline = bases.pipeline(BOLT)
    for series, count in ((10, 96), (100, 48)):
        for length in (512, 2048):
            job = Job(series, 4000, 1 + count * 512 // length, 1, context_length=length)
            predictor = job.predictor(pipeline, warmup=2)
            predictor.predict_df(job.rows(0, job.ends[0]))
            seconds = np.zeros(2)
            for end, contexts in zip(job.ends[1:], torch.tensor(job.contexts()[1:]), strict=True):
                seconds[0] += timed(pipeline.predict_quantiles, contexts, job.horizon)[0]
                seconds[1] += timed(predictor.predict_df, job.rows(end - 1, end))[0]
            bare, adapted = 1000 * seconds / (job.windows - 1)
            row = {"Bare, ms": bare, "Adapted, ms": adapted, "Ratio": f"{adapted / bare:.2f}"}
            yield f"{series} series, context {length:,}", row


def ragged(args: argparse.Namespace) -> Rows:
    """The first call on 1,000 daily series of 400 steps, which end together or at random over three years."""
    df = Job(1000, 400, 1, 1).rows(0, 400)
    together = df.assign(ds=np.tile(pd.date_range("2021", periods=400), 1000))
    later = np.random.default_rng(0).integers(1095, size=1000).repeat(400).astype("m8[D]")
    for name in ("seasonal-naive", BOLT):
        base = bases.pipeline(name) if name == BOLT else name
        first, second = (
            timed(TTAPredictor(base, prediction_length=14).predict_df, rows)[0]
            for rows in (together, together.assign(ds=together["ds"] + later))
        )
        yield name, {"Together, s": first, "At random, s": second, "Ratio": second / first}


def _cutoff_by_cutoff(pipeline: Any, contexts: torch.Tensor, horizon: int) -> list[Any]:
    return [pipeline.predict_quantiles(each, horizon) for each in contexts]


def autocast(args: argparse.Namespace) -> Rows:
    """Backtests on Chronos-2 at context 2,048, over the stock pipeline's forecasts of those windows."""
    pipeline = bases.pipeline("chronos-2")
    for job in (Job(10, 4000, 60, 24, context_length=2048), Job(200, 4000, 30, 24, context_length=2048)):
        contexts = torch.tensor(job.contexts())[:, :, None]
        jobs = {"Stock": partial(_cutoff_by_cutoff, pipeline, contexts, job.horizon)}
        jobs |= {
            f"`autocast={choice}`": _new(job, "backtest", pipeline, "blend", warmup="auto", autocast=choice)
            for choice in (False, True)
        }
        yield str(job), _ratios(fastest(jobs, args.rounds))


def precision(args: argparse.Namespace) -> Rows:
    """The gain over Chronos-2 in float32, without autocast and with it. If need be, it is emulated."""
    pipeline = bases.pipeline("chronos-2")
    for name in ("hospital_1M", "aus_tourism_1Q", "otexts_views_1D"):
        task = tasks.load(name)
        exact = task.backtest(pipeline)
        with patch("tta_plugin.backbones.precision.bfloat16_is_faster", return_value=True):
            quick = task.backtest(pipeline, autocast=True)
        frozen = task.scaled_quantile_loss(task.backtest(pipeline, "none"))
        gains = (percent_gain(task.scaled_quantile_loss(each), frozen) for each in (exact, quick))
        moved = (
            (quick["base"] - exact["base"]).abs() / exact.groupby("unique_id")["y"].transform("std")
        ).mean()
        row = dict(zip(("Gain in float32", "With autocast"), map("{:.2f}".format, gains), strict=True))
        yield name, row | {"Base moved, % of a deviation": f"{100 * moved:.2f}"}


def libraries(args: argparse.Namespace) -> Rows:
    """Each backbone against its library's own way to do the same job."""
    for label, make in LIBRARIES.items():
        if args.only in label:
            for job, interface, base, theirs in make():
                jobs = {name: _new(job, interface, base, name) for name in ("none", "blend")}
                yield (
                    f"{label}, `{interface}`, {job}",
                    _ratios(fastest({"Library": theirs} | jobs, args.rounds)),
                )


def adapters(args: argparse.Namespace) -> Rows:
    """Milliseconds a forecast on the seasonal-naive base, with every default, the warm-up included."""
    for adapter in PRESETS:
        row = {}
        for size, job in SIZES.items():
            interfaces = ("predict", "backtest", "predict_df")
            jobs = {name: _new(job, name, "seasonal-naive", adapter, warmup="auto") for name in interfaces}
            for name, seconds in fastest(jobs, args.rounds).items():
                row[f"`{name}`, {size}"] = f"{1000 * seconds / job.series / job.windows:.2f}"
        yield adapter, row


def chores(args: argparse.Namespace) -> Rows:
    """Seconds for the reports, saving and loading, and the command line, with the blend."""
    for size, job in (SIZES | {"ten times large": replace(SIZES["large"], series=3000)}).items():
        seconds, result = timed(job.through("backtest"), job.predictor("seasonal-naive", warmup="auto"))
        with tempfile.TemporaryDirectory() as folder:
            jobs = {
                "`to_html`": result.to_html,
                "`report`": result.predictor.report,
                "`save`": partial(result.predictor.save, folder),
                "`load`": partial(TTAPredictor.load, folder),
            }
            row = {"`backtest`": seconds} | fastest(jobs, args.rounds)
        row["`tta-plugin backtest`"] = job.seconds_in_a_shell("seasonal-naive", "blend")
        yield size, {name: f"{seconds:.2f}" for name, seconds in row.items()}


def _as_function(name: str, base: Any, horizon: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """The base as the literal algorithm calls it."""
    if name == "PatchTST":
        model = base.models[0].eval()
        return partial(by_channel, lambda rows: model({"insample_y": rows[..., None]})[..., 0])
    if name == BOLT:
        return partial(by_channel, lambda rows: base.model(context=rows).quantile_preds[:, 4, :horizon])
    return base


def literal(args: argparse.Namespace) -> Rows:
    """DBCM as published against Algorithm 1, at every step of ETTh1's test split or its first windows."""
    whole = data.standard("ETTh1")
    for name, horizon, windows in (
        ("ols", 96, None),
        ("ols", 720, None),
        ("PatchTST", 96, None),
        (BOLT, 64, 1000),
    ):
        if args.only in name:
            panel = replace(whole, values=whole.values[:, : windows and whole.test_start + windows + horizon])
            yield f"{name}, H={horizon}", _against_literal(name, panel, horizon, args.rounds)


def _against_literal(name: str, panel: data.Panel, horizon: int, rounds: int) -> dict[str, str]:
    base = bases.pipeline(name) if name == BOLT else bases.load(name, panel, 96, horizon)
    if name == "PatchTST":
        from neuralforecast import NeuralForecast

        base = NeuralForecast.load(str(base))
    function, found = _as_function(name, base, horizon), dict[str, float]()
    ours = partial(
        run, panel, base, horizon=horizon, step=1, multivariate=True, context_length=96, **PUBLISHED
    )
    jobs = {
        "Algorithm 1": lambda: found.update(
            algorithm_1(function, panel.values, panel.test_start, 96, horizon)
        ),
        "Frozen backtest": partial(ours, "none"),
        "DBCM backtest": lambda: found.update(ours("dbcm")),
    }
    seconds = fastest(jobs, rounds)
    theirs, frozen, adapted = seconds.values()
    return {f"{label}, s": f"{time:.1f}" for label, time in seconds.items()} | {
        "Speed-up": f"{theirs / adapted:.2f}",
        "With the frozen run on both sides": f"{(theirs + frozen) / adapted:.2f}",
        "Its MSE": f"{found['revised']:.4f}",
        "Our MSE": f"{found['adapted mse']:.4f}",
    }


if __name__ == "__main__":
    parser = table_parser(
        __doc__,
        overhead,
        warmup,
        steady,
        ragged,
        autocast,
        precision,
        libraries,
        adapters,
        chores,
        literal,
    )
    parser.add_argument("--bases", nargs="+", default=[BOLT, "chronos-2"], help="for overhead")
    parser.add_argument("--only", default="", help="for libraries and literal: the rows with this text")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    show(args.table(args))
