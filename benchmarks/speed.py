"""What adapting costs, side by side with the bare base and with the literal Algorithm 1."""

import argparse
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from tta_plugin import TTAPredictor, backtest

from . import bases, data
from .common import PUBLISHED, run, show
from .literal import algorithm_1
from .networks import by_channel

Rows = Iterator[tuple[str, dict]]
CONTEXT, HORIZON = 512, 24
START = pd.Period("2024-01-01", "h")
JOBS = {  # interface, series, history, windows, step
    "chronos-bolt-tiny": (
        ("predict", 7, 8000, 200, 1),
        ("backtest", 7, 8000, 200, 1),
        ("backtest", 7, 8000, 100, 24),
        ("backtest", 200, 2000, 6, 24),
        ("predict_df", 10, 2000, 100, 1),
        ("predict_df", 100, 2000, 24, 1),
    ),
    "chronos-2": (("predict_df", 8, 2000, 24, 1),),
}


def timed(job: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[float, Any]:
    began = time.perf_counter()
    result = job(*arguments, **options)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - began, result


class Waves:
    """Noisy hourly cycles."""

    def __init__(self, series: int, length: int) -> None:
        random = np.random.default_rng(0)
        self.values = 5 + np.sin(2 * np.pi * np.arange(length) / 24 + random.uniform(0, 6, (series, 1)))
        self.values += 0.3 * random.normal(size=self.values.shape)
        self.times = pd.period_range(START, periods=length).to_timestamp()

    def rows(self, start: int, stop: int) -> pd.DataFrame:
        ids, stamps = (
            np.arange(len(self.values)).repeat(stop - start),
            np.tile(self.times[start:stop], len(self.values)),
        )
        return pd.DataFrame({"unique_id": ids, "ds": stamps, "y": self.values[:, start:stop].ravel()})


def measure(
    base: str, adapters: list[str], interface: str, series: int, history: int, windows: int, step: int
) -> dict:
    """The time of the windows after the first, as a multiple of the bare pipeline's."""
    ends = history + step * np.arange(1, windows + 1)
    panel, pipeline = Waves(series, ends[-1] + HORIZON), bases.pipeline(base)
    whole, ticks = panel.rows(0, ends[-1] + HORIZON), [panel.rows(end - step, end) for end in ends]

    def bare() -> None:
        contexts = torch.tensor(
            np.concatenate([panel.values[:, end - CONTEXT : end] for end in ends])
        ).float()
        for call in contexts.split(series) if interface == "predict_df" else [contexts]:
            for batch in call.split(2048 if torch.cuda.is_available() else 128):
                pipeline.predict_quantiles(batch[:, None] if base == "chronos-2" else batch, HORIZON)

    def adapted(predictor: TTAPredictor) -> None:
        if interface == "predict":
            pairs = [(id, row[:end]) for id, row in enumerate(panel.values) for end in ends]
            list(predictor.predict({"item_id": id, "start": START, "target": target} for id, target in pairs))
        elif interface == "backtest":
            backtest(predictor, whole, n_windows=windows, step=step, progress=False)
        else:
            for tick in ticks:
                predictor.predict_df(tick)

    pipeline.predict_quantiles([torch.ones(CONTEXT)], HORIZON)
    row: dict[str, Any] = {"Bare, s": timed(bare)[0]}
    for adapter in adapters:
        predictor = TTAPredictor(
            pipeline, adapter, prediction_length=HORIZON, context_length=CONTEXT, warmup=0
        )
        predictor.predict_df(panel.rows(0, history))
        row[adapter] = f"{timed(adapted, predictor)[0] / row['Bare, s']:.2f}"
    return row


def overhead(args: argparse.Namespace) -> Rows:
    """Each interface's time over that of the bare pipeline's batched call on the same windows."""
    for base in args.bases:
        for job in JOBS[base]:
            interface, series, history, windows, step = job
            yield (
                f"{base}, `{interface}`, {series} series of {history}, {windows} windows {step} apart",
                measure(base, args.adapters, *job),
            )


def _as_function(name: str, panel: data.Panel, horizon: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """The base as the literal algorithm calls it."""
    if name == "ols":
        return bases.load(name, panel, 96, horizon)
    if name == "PatchTST":
        from neuralforecast import NeuralForecast

        model = NeuralForecast.load(str(bases.load(name, panel, 96, horizon))).models[0].eval()
        rows = lambda x: model({"insample_y": x[..., None]})[..., 0]  # noqa: E731
    else:
        rows = lambda x: bases.pipeline(name).model(context=x).quantile_preds[:, 4, :horizon]  # noqa: E731
    return partial(by_channel, rows)


def literal(args: argparse.Namespace) -> Rows:
    """DBCM as published against Algorithm 1, at every step of ETTh1's test split or its first windows."""
    whole = data.standard("ETTh1")
    for name, horizon, windows in (
        ("ols", 96, None),
        ("ols", 720, None),
        ("PatchTST", 96, 1000),
        ("chronos-bolt-tiny", 64, 400),
    ):
        panel = replace(whole, values=whole.values[:, : windows and whole.test_start + windows + horizon])
        function = _as_function(name, panel, horizon)
        base = bases.pipeline(name) if name in bases.PRETRAINED else bases.load(name, panel, 96, horizon)
        theirs, found = timed(algorithm_1, function, panel.values, panel.test_start, 96, horizon)
        ours = run(panel, base, "dbcm", horizon, 1, multivariate=True, context_length=96, **PUBLISHED)
        yield (
            f"{name}, H={horizon}",
            {
                "Algorithm 1, s": theirs,
                "Ours, s": ours["seconds"],
                "Speed-up": f"{theirs / ours['seconds']:.2f}",
                "Its MSE": f"{found['revised']:.4f}",
                "Our MSE": f"{ours['adapted mse']:.4f}",
            },
        )


if __name__ == "__main__":
    tables = {table.__name__: table for table in (overhead, literal)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=list(tables))
    parser.add_argument("--bases", nargs="+", choices=list(JOBS), default=list(JOBS))
    parser.add_argument("--adapters", nargs="+", default=["none", "blend", "dbcm"])
    args = parser.parse_args()
    show(tables[args.table](args))
