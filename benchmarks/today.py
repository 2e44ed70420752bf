"""Adapting against what users do today, on ETTh1's test period: refitting and fine-tuning."""

import argparse
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from tta_plugin.diagnostics.wording import percent_gain

from . import bases, data
from .cache import cell
from .common import run, show
from .networks import long_frame, neuralforecast

REFIT_EVERY, REFIT_STEPS, TUNING_STEPS, TUNING_BATCH = 14, 200, 30, 8


def _found(errors: dict, extra_seconds: float = 0.0) -> tuple[float, float]:
    return errors["adapted mse"], errors["seconds"] + extra_seconds


def refit(horizon: int = 96, step: int = 47) -> dict:
    """A DLinear trained on all that precedes the test, and trained further every four weeks."""
    panel = data.standard("ETTh1")
    windows = (panel.values.shape[1] - panel.test_start - horizon) // step + 1
    known = panel.values.shape[1] - horizon - (windows - 1) * step
    forecaster = neuralforecast(
        "DLinear", len(panel.values), 96, horizon, learning_rate=5e-3, windows_batch_size=256
    )
    forecaster.fit(long_frame(panel.values[:, :known]))
    found = {
        name: _found(run(panel, forecaster, adapter, horizon, step, n_windows=windows))
        for name, adapter in (("frozen", "none"), ("blend", "blend"))
    }
    (model,) = forecaster.models
    model.max_steps = model.trainer_kwargs["max_steps"] = REFIT_STEPS
    model.learning_rate, began = 5e-4, time.perf_counter()
    table = forecaster.cross_validation(
        long_frame(panel.values), n_windows=windows, step_size=step, refit=REFIT_EVERY
    )
    return found | {
        "refitted": (float(np.square(table["DLinear"] - table["y"]).mean()), time.perf_counter() - began)
    }


def fine_tune(horizon: int = 64, step: int = 107) -> dict:
    """Chronos-2 at context 512, with all its weights tuned briefly on what precedes the test."""
    panel, pipeline = data.standard("ETTh1"), bases.pipeline("chronos-2")

    def test(base: Any, adapter: str) -> dict:
        return run(panel, base, adapter, horizon, step, context_length=512)

    found = {"frozen": _found(test(pipeline, "none")), "blend": _found(test(pipeline, "blend"))}
    began, settings = (
        time.perf_counter(),
        {"num_steps": TUNING_STEPS, "batch_size": TUNING_BATCH, "learning_rate": 1e-5},
    )
    with tempfile.TemporaryDirectory() as folder:
        past = list(torch.tensor(panel.values[:, : panel.test_start]).float())
        tuned = pipeline.fit(
            past, horizon, context_length=512, output_dir=folder, disable_tqdm=True, **settings
        )
    seconds = time.perf_counter() - began
    return found | {"fine-tuned": _found(test(tuned, "none"), seconds)}


def rows() -> Iterator[tuple[str, dict]]:
    for base, measure in (("DLinear", refit), ("Chronos-2", fine_tune)):
        found = cell(measure)
        for name, (mse, seconds) in found.items():
            yield (
                f"{base}, {name}",
                {"MSE": f"{mse:.4f}", "Gain": percent_gain(mse, found["frozen"][0]), "Seconds": seconds},
            )


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    show(rows())
