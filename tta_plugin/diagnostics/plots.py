"""The pictures of a backtest. Each is drawn into a matplotlib figure or subfigure."""

from collections.abc import Callable, Mapping
from typing import Any

import matplotlib.dates
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ..scores import ADAPTED, BASE
from .summary import BacktestScores
from .wording import percent_gain, printable

GREY = "#8a8f98"
BLUE = "#1f6feb"
RED = "#cf222e"
INK = "#24292f"
OTHERS = ("#1a7f37", "#bf8700", "#8250df", "#bc4c00", "#1b7c83", "#bf3989")
NAMED_SERIES = 25


def forecasts(figure: Any, result: BacktestScores) -> None:
    """The last forecast of the series with the best, the middle and the worst gain, with 80% intervals."""
    gains = result.by_series["gain"].reset_index(drop=True)
    scored = result.by_series[BASE, "mse"].notna().to_numpy()
    order = gains[scored if scored.any() else slice(None)].fillna(0).sort_values(ascending=False).index
    chosen = list(dict.fromkeys([order[0], order[len(order) // 2], order[-1]]))
    for axes, series in zip(_axes(figure, len(chosen)), chosen, strict=True):
        shown = {name: column[series] for name, column in result._last_windows.items()}
        leads = result.by_lead.index.to_numpy()
        axes.plot(
            np.arange(-len(shown["actual"]), 0) + leads[-1] + 1,
            shown["actual"],
            color=INK,
            lw=1,
            label="actual",
        )
        for name, colour in ((BASE, GREY), (ADAPTED, BLUE)):
            axes.fill_between(leads, *shown[f"{name} interval"].T, color=colour, alpha=0.18, lw=0)
            axes.plot(leads, shown[name], color=colour, label=name, marker=_marker(leads))
        gain = "" if np.isnan(gains[series]) else f" ({gains[series]:+.1f}%)"
        axes.set_title(_short(result.by_series.index[series]) + gain, parse_math=False, fontsize=10)
        axes.set_xlabel("Steps after the cutoff")
    figure.axes[0].legend(frameon=False, fontsize=8)


def cumulative_gain(figure: Any, result: BacktestScores) -> None:
    """The gain over all forecasts up to each cutoff."""
    (axes,) = _axes(figure)
    totals = result.losses_so_far
    for name, colour in _runs(result):
        axes.plot(percent_gain(totals[name], totals[BASE]), color=colour, label=name, marker=_marker(totals))
    _finish(axes, "Cutoff", _gain(result), totals.index)


def gain_by_lead(figure: Any, result: BacktestScores) -> None:
    """The gain at each step ahead."""
    (axes,) = _axes(figure)
    errors = result.losses_in(result.by_lead)
    for name, colour in _runs(result):
        axes.plot(percent_gain(errors[name], errors[BASE]), color=colour, label=name, marker=_marker(errors))
    _finish(axes, "Steps ahead", _gain(result))


def gain_by_series(figure: Any, result: BacktestScores) -> None:
    """Each series' gain, from the best to the worst. Losses beyond 100% are cut off."""
    (axes,) = _axes(figure)
    gains = result.by_series["gain"].dropna().clip(lower=-100).sort_values(ascending=False)
    place = np.arange(len(gains))
    if len(gains) <= NAMED_SERIES:
        axes.bar(place, gains, color=np.where(gains < 0, RED, BLUE))
        axes.set_xticks(
            place,
            [_short(name, 14) for name in gains.index],
            rotation=60,
            ha="right",
            parse_math=False,
            fontsize=8,
        )
        axes.set_xlim(len(gains) / 2 - 0.5 + np.array([-0.5, 0.5]) * max(len(gains) + 1, 6))
    else:
        for part, colour in ((gains.clip(lower=0), BLUE), (gains.clip(upper=0), RED)):
            axes.fill_between(place + 1, part, color=colour, lw=0, step="mid")
    _finish(axes, "" if len(gains) <= NAMED_SERIES else "Series, by rank", _gain(result))


def weights(figure: Any, result: BacktestScores) -> None:
    """The share of each adapter and base in the mean, as the guard set it."""
    (axes,) = _axes(figure)
    table = result.weights
    colours = [*np.resize([BLUE, *OTHERS], table.shape[1] - 1), "#d0d7de"]
    if len(table) > 1:
        axes.stackplot(table.index, table.T, labels=table.columns, colors=colours, alpha=0.85, step="post")
        axes.set_ylim(0, 1)
        _finish(axes, "Cutoff", "Weight", table.index)
    else:
        axes.bar(table.columns, table.iloc[0], color=colours)
        _finish(axes, "", "Weight")


def calibration(figure: Any, result: BacktestScores) -> None:
    """How often the actual lay at or below each quantile. A calibrated forecast follows the diagonal."""
    (axes,) = _axes(figure)
    table = result.calibration
    axes.plot([0, 1], [0, 1], color=INK, lw=0.6, ls=":")
    for name, colour in [(BASE, GREY), *_runs(result)]:
        if table[name].notna().any():
            axes.plot(table[name], color=colour, marker="o", ms=3, label=name)
    _finish(axes, "Quantile level", "Share of actuals")


PICTURES: dict[str, Callable[[Any, BacktestScores], None]] = {
    "Forecasts": forecasts,
    "Cumulative gain": cumulative_gain,
    "Gain by lead": gain_by_lead,
    "Gain by series": gain_by_series,
    "The guard's weights": weights,
    "Calibration": calibration,
}


def overview(result: BacktestScores) -> Figure:
    from matplotlib import pyplot

    figure = pyplot.figure(figsize=(13, 10), layout="constrained")
    figure.suptitle(result.verdict, wrap=True)
    grid = figure.add_gridspec(3, 6)
    cells = [grid[0, :], grid[1, :3], grid[1, 3:], grid[2, :2], grid[2, 2:4], grid[2, 4:]]
    for cell, (title, draw) in zip(cells, PICTURES.items(), strict=True):
        part = figure.add_subfigure(cell)
        part.suptitle(title, fontsize=11)
        draw(part, result)
    return figure


def channel_spaces(spaces: Mapping[str, Any]) -> Figure:
    """Of named ``ChannelSpace``s."""
    from matplotlib import pyplot

    figure = pyplot.figure(figsize=(10, 3.5), layout="constrained")
    explained, leading = _axes(figure, 2)
    for name, space in spaces.items():
        first = space.directions[:, 0]
        count = np.arange(1, len(space.shares) + 1)
        explained.plot(count, space.shares, label=name, marker=_marker(count))
        leading.plot(count, first * np.sign(first[np.abs(first).argmax()]), marker=_marker(count))
    _finish(explained, "Directions", "Variance explained")
    _finish(leading, "Channel", "First direction")
    return figure


def _axes(figure: Any, count: int = 1) -> list[Any]:
    row = list(figure.subplots(1, count, squeeze=False)[0])
    for axes in row:
        axes.spines[["top", "right"]].set_visible(False)
    return row


def _gain(result: BacktestScores) -> str:
    return f"Gain in {result.metric.upper()}, %"


def _runs(result: BacktestScores) -> list[tuple[str, str]]:
    names = [name for name in result.seconds.index if name != BASE]
    return list(zip(names, np.resize([BLUE, *OTHERS], len(names)), strict=True))


def _finish(axes: Any, x: str, y: str, times: pd.Index | None = None) -> None:
    axes.set(xlabel=x, ylabel=y)
    axes.axhline(0, color=INK, lw=0.6)
    if isinstance(times, pd.DatetimeIndex):
        axes.xaxis.set_major_formatter(
            matplotlib.dates.ConciseDateFormatter(axes.xaxis.get_major_locator(), times.tz)
        )
    if len(axes.get_legend_handles_labels()[0]) > 1:
        axes.legend(fontsize=8, framealpha=0.8, edgecolor="none")


def _marker(points: Any) -> str:
    return "." if len(points) < 12 else ""


def _short(name: Any, width: int = 32) -> str:
    text = printable(name)
    return text if len(text) <= width else f"{text[: width - 1]}…"
