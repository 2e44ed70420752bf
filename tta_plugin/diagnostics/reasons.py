"""A picture of one forecast, and of what moved it from the base's."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import dates, pyplot
from matplotlib.figure import Figure

from ..data.columns import some
from ..data.tables import to_pandas
from .plots import BLUE, GREY, INK, OTHERS
from .wording import printable

EFFECT = "effect_"


def plot_forecast(forecast: Any, id: Hashable | None = None, actuals: pd.Series | None = None) -> Figure:
    """Draw the base's and the adapted forecast of one series, and below them each effect by step.

    Parameters
    ----------
    forecast
        What ``predict_df(..., explain=True)`` returned.
    id
        The series to draw, if there are several.
    actuals
        Its values by time, to draw beside the forecast.
    """
    table = to_pandas(forecast)
    if "mean" not in table:
        raise ValueError("plot_forecast needs the result of predict_df(..., explain=True), not sample paths.")
    time = table.columns.get_loc("cutoff") - 1
    ids = table.iloc[:, :time].agg(tuple, axis=1) if time > 1 else table.iloc[:, 0]
    if id is None and ids.nunique() == 1:
        id = ids.iloc[0]
    table = table[[each == id for each in ids]]
    if table.empty:
        raise ValueError(f"Choose one of the series {some(ids.unique())} with id=...")
    times = _drawable(table.iloc[:, time])
    levels = table.loc[:, "mean":"base"].columns[1:-1]

    figure, (above, below) = pyplot.subplots(
        2, sharex=True, figsize=(9, 5), height_ratios=[3, 2], layout="constrained"
    )
    if actuals is not None:
        shown = actuals.iloc[-3 * max(len(table), 8) :]
        above.plot(_drawable(shown.index), shown, color=INK, lw=1, label="actual")
    band = f"{levels[0]} to {levels[-1]}"
    above.fill_between(times, table[levels[0]], table[levels[-1]], color=BLUE, alpha=0.15, lw=0, label=band)
    above.plot(times, table["base"], color=GREY, marker=".", label="base")
    above.plot(times, table["mean"], color=BLUE, marker=".", label="adapted")
    above.set_title(printable(id), parse_math=False)
    _stack(below, times, table.filter(regex=f"^{EFFECT}"))
    below.set_ylabel("Adapted minus base")
    if isinstance(times, pd.DatetimeIndex):
        below.xaxis.set_major_formatter(dates.ConciseDateFormatter(below.xaxis.get_major_locator(), times.tz))
    for axes in (above, below):
        axes.spines[["top", "right"]].set_visible(False)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(frameon=False, fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def _drawable(times: Any) -> pd.Index:
    index = pd.Index(times)
    if isinstance(index, pd.PeriodIndex):
        return index.to_timestamp()
    return pd.DatetimeIndex(index) if index.dtype == object else index


def _stack(axes: Any, times: pd.Index, effects: pd.DataFrame) -> None:
    """Bars that pile up from zero: what raised the forecast above it, and what lowered it below."""
    width = 0.8 * (times[1] - times[0]) if len(times) > 1 else 0.8
    top, bottom = np.zeros((2, len(times)))
    notable = effects.abs().max() > 1e-3 * effects.abs().max().max()
    colours = np.resize([BLUE, *OTHERS, GREY], effects.shape[1])
    for name, colour in zip(effects.columns[notable], colours[notable], strict=True):
        effect = effects[name].to_numpy()
        start = np.where(effect > 0, top, bottom)
        axes.bar(times, effect, width, start, color=colour, label=name.removeprefix(EFFECT))
        top += effect.clip(min=0)
        bottom += effect.clip(max=0)
    axes.axhline(0, color=INK, lw=0.6)
