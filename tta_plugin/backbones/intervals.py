"""Quantile levels as the central intervals that StatsForecast and MLForecast speak of, and back."""

import pandas as pd
import torch

from .protocol import Contexts, Forecast


def widths(levels: tuple[float, ...]) -> list[float]:
    """In percent, such as 80 for the levels 0.1 and 0.9."""
    return sorted({_width(level) for level in levels} - {0})


def read(table: pd.DataFrame, model: str, contexts: Contexts) -> Forecast:
    """From a library's forecast with a row per series and lead, in the order of the contexts."""
    mean = torch.tensor(table[model].to_numpy(float)).view(len(contexts), contexts.horizon)
    columns = [
        model if level == 0.5 else f"{model}-{'lo' if level < 0.5 else 'hi'}-{_width(level)}"
        for level in contexts.levels
    ]
    if columns[0] not in table:
        return Forecast(mean)
    quantiles = torch.tensor(table[columns].to_numpy(float)).unflatten(0, mean.shape)
    # With too few values for an interval, a library gives NaN beside a good mean.
    return Forecast(mean, quantiles.where(quantiles.isfinite(), mean[..., None]))


def _width(level: float) -> float:
    return round(abs(200 * level - 100), 6)
