"""A synthetic panel's last windows, asked for through each interface."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tta_plugin import TTAPredictor, backtest

from .common import timed

START = pd.Period("2024-01-01", "h")


@dataclass(frozen=True)
class Job:
    """Noisy hourly cycles: a ``history``, and then ``windows`` cutoffs ``step`` apart."""

    series: int
    history: int
    windows: int
    step: int
    horizon: int = 24
    context_length: int = 512

    def __str__(self) -> str:
        return f"{self.series:,} series of {self.history:,}, {self.windows} cutoffs {self.step} apart"

    @cached_property
    def ends(self) -> np.ndarray:
        return self.history + self.step * np.arange(1, self.windows + 1)

    @cached_property
    def values(self) -> np.ndarray:
        random, time = np.random.default_rng(0), np.arange(self.ends[-1] + self.horizon)
        values = 5 + np.sin(2 * np.pi * time / 24 + random.uniform(0, 6, (self.series, 1)))
        return values + 0.3 * random.normal(size=values.shape)

    def rows(self, start: int = 0, stop: int | None = None) -> pd.DataFrame:
        times = pd.date_range(START.start_time, periods=self.values.shape[1], freq="h")[start:stop]
        ids, stamps = np.arange(self.series).repeat(len(times)), np.tile(times, self.series)
        return pd.DataFrame({"unique_id": ids, "ds": stamps, "y": self.values[:, start:stop].ravel()})

    def contexts(self) -> np.ndarray:
        """``(windows, series, context_length)``"""
        return np.stack([self.values[:, end - self.context_length : end] for end in self.ends]).astype(
            "float32"
        )

    def entries(self) -> list[dict[str, Any]]:
        targets = enumerate(self.values.astype("float32"))
        return [
            {"item_id": id, "start": START, "target": row[:end]} for id, row in targets for end in self.ends
        ]

    def predictor(self, base: Any, adapter: str = "blend", warmup: Any = 0, **options: Any) -> TTAPredictor:
        return TTAPredictor(
            base,
            adapter,
            prediction_length=self.horizon,
            context_length=self.context_length,
            warmup=warmup,
            **options,
        )

    def through(self, interface: str) -> Callable[[TTAPredictor], Any]:
        """The job for a new predictor, with its input made beforehand."""
        if interface == "predict":
            entries = self.entries()
            return lambda predictor: list(predictor.predict(entries))
        if interface == "backtest":
            return partial(backtest, data=self.rows(), n_windows=self.windows, step=self.step, progress=False)
        ticks = [self.rows(start, stop) for start, stop in zip([0, *self.ends], self.ends, strict=False)]
        return lambda predictor: [len(predictor.predict_df(tick)) for tick in ticks]

    def seconds_in_a_shell(self, base: str, adapter: str) -> float:
        """``tta-plugin backtest`` on a CSV file, from start to exit."""
        options = {
            "base": base,
            "adapter": adapter,
            "horizon": self.horizon,
            "context-length": self.context_length,
        }
        options |= {"windows": self.windows, "step": self.step}
        with tempfile.TemporaryDirectory() as folder:
            self.rows().to_csv(path := Path(folder) / "series.csv", index=False)
            command = [sys.executable, "-m", "tta_plugin", "backtest", str(path)]
            command += [f"--{name}={value}" for name, value in options.items()]
            return timed(subprocess.run, command, check=True, capture_output=True)[0]
