"""What adapting costs, as a multiple of the bare Chronos-Bolt pipeline's batched call on the same windows."""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pandas as pd
import torch

from tta_plugin import TTAPredictor, backtest

from . import bases
from .common import show

CONTEXT, HORIZON = 512, 24
START = pd.Period("2024-01-01", "h")
JOBS = (  # interface, series, history, windows, step
    ("predict", 7, 8000, 300, 1),
    ("backtest", 7, 8000, 300, 1),
    ("backtest", 7, 8000, 100, 24),
    ("backtest", 200, 2000, 10, 24),
    ("predict_df", 10, 2000, 100, 1),
    ("predict_df", 200, 2000, 50, 1),
)


def seconds(job: Callable[[], object]) -> float:
    began = time.perf_counter()
    job()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - began


def measure(base: str, interface: str, series: int, history: int, windows: int, step: int) -> dict:
    """The time of the windows after the first, which pays for the start and is reported apart."""
    ends = history + step * np.arange(windows + 1)
    random, length = np.random.default_rng(0), ends[-1] + HORIZON
    values = 5 + np.sin(2 * np.pi * np.arange(length) / 24 + random.uniform(0, 6, (series, 1)))
    values += 0.3 * random.normal(size=values.shape)
    times, pipeline = pd.period_range(START, periods=length).to_timestamp(), bases.pipeline(base)

    def rows(start: int, stop: int) -> pd.DataFrame:
        ids, stamps = np.arange(series).repeat(stop - start), np.tile(times[start:stop], series)
        return pd.DataFrame({"unique_id": ids, "ds": stamps, "y": values[:, start:stop].ravel()})

    def bare() -> None:
        contexts = torch.tensor(np.concatenate([values[:, end - CONTEXT : end] for end in ends[1:]])).float()
        for call in contexts.split(series) if interface == "predict_df" else [contexts]:
            for batch in call.split(2048 if torch.cuda.is_available() else 128):
                pipeline.predict_quantiles(batch, HORIZON)

    def adapted(predictor: TTAPredictor) -> None:
        if interface == "predict":
            list(
                predictor.predict(
                    {"item_id": i, "start": START, "target": values[i, :end]}
                    for i in range(series)
                    for end in ends[1:]
                )
            )
        elif interface == "backtest":
            backtest(predictor, whole, n_windows=windows, step=step, progress=False)
        else:
            for tick in ticks:
                predictor.predict_df(tick)

    whole, ticks = rows(0, length), [rows(end - step, end) for end in ends[1:]]
    pipeline.predict_quantiles(torch.ones(1, CONTEXT), HORIZON)
    row = {"Bare seconds": seconds(bare)}
    for adapter in ("none", "blend", "dbcm"):
        predictor = TTAPredictor(pipeline, adapter, prediction_length=HORIZON, context_length=CONTEXT)
        first = seconds(partial(predictor.predict_df, rows(0, history)))
        row[adapter] = f"{seconds(partial(adapted, predictor)) / row['Bare seconds']:.2f}"
        if adapter != "none":
            row[f"{adapter}, first call seconds"] = first
    return row


def table(base: str) -> Iterator[tuple[str, dict]]:
    for job in JOBS:
        interface, series, history, windows, step = job
        yield (
            f"`{interface}`, {series} series of {history}, {windows} windows {step} apart",
            measure(base, *job),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", choices=bases.PRETRAINED[:2], default="chronos-bolt-tiny")
    show(table(parser.parse_args().base))
