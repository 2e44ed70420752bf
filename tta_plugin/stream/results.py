"""From the loop's answers to the columns that a call returns."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from torch import Tensor

from ..combine.chain import Status, effects
from ..config import MOST_PATH_STEPS, MOST_PATH_VALUES, require_count
from .output import AdaptedForecast, Answers
from .paths import Paths
from .stream import Stream

Output = Literal["quantiles", "samples"]
LABELS = np.array([status.label for status in Status], object)
DEFAULT_SAMPLES = 100


@dataclass(frozen=True)
class Wanted:
    """What a call asks for."""

    output: Output = "quantiles"
    num_samples: int | None = None
    """If ``None``, a base that samples keeps its own paths."""
    cumulative: bool = False
    explain: bool = False

    def __post_init__(self) -> None:
        if self.output not in ("quantiles", "samples"):
            raise ValueError(f"output must be 'quantiles' or 'samples', not {self.output!r}.")
        if self.samples and self.num_samples is not None:
            require_count("num_samples", self.num_samples)
        if self.samples and self.explain:
            raise ValueError("explain=True explains the mean, so it needs output='quantiles'.")

    @property
    def samples(self) -> bool:
        return self.output == "samples"


def collect(answers: Answers, requests: int, stream: Stream, wanted: Wanted) -> dict[str, np.ndarray]:
    """NumPy arrays with a row per request, at the levels that the user asked for."""
    if wanted.samples:
        steps = (wanted.num_samples or DEFAULT_SAMPLES) * stream.task.prediction_length
        require_count("num_samples times prediction_length", steps, most=MOST_PATH_STEPS)
        require_count("The number of values in all paths", steps * requests, most=MOST_PATH_VALUES)
    columns: dict[str, np.ndarray] = {}
    for rows, forecast in answers:
        for name, column in _columns(stream, forecast, wanted).items():
            array = column.cpu().numpy()
            if name not in columns:
                columns[name] = np.empty((requests, *array.shape[1:]), array.dtype)
            columns[name][rows] = array
    return columns | {"status": LABELS[columns["status"]]}


def _columns(stream: Stream, forecast: AdaptedForecast, wanted: Wanted) -> dict[str, Tensor]:
    found = {"mean": forecast.mean, "base_mean": forecast.base_mean}
    if wanted.explain and forecast.origin is not None:
        moves = effects(*forecast.origin, stream.combiner.experts)
        found |= {f"effect_{name}": move[:, stream.task.lead_time :] for name, move in moves.items()}
    if wanted.samples:
        found["samples"] = _samples(stream, forecast, wanted.num_samples)
    if wanted.cumulative:
        found = {name: column.cumsum(1) for name, column in found.items()}
    if not wanted.samples:
        quantiles = Paths(stream, forecast).total_quantiles() if wanted.cumulative else forecast.quantiles
        settings = stream.settings
        found["quantiles"] = quantiles[
            ..., [settings.levels.index(level) for level in settings.quantile_levels]
        ]
    return found | {"status": forecast.status}


def _samples(stream: Stream, forecast: AdaptedForecast, count: int | None) -> Tensor:
    paths = Paths(stream, forecast)
    own = forecast.base_samples
    if count is not None or own is None:
        return paths.drawn(count or DEFAULT_SAMPLES)
    return paths.moved(own) if stream.reconciler is None else paths.drawn(own.shape[2])
