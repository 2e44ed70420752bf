"""The report of a predictor that is running."""

from dataclasses import dataclass

import pandas as pd
import torch

from ..combine.chain import Status
from ..scores import TERMS, metrics
from ..stream.stream import Stream
from .wording import as_html, as_text, percent_gain

FORECASTS = pd.Index(["base", "adapted"])


@dataclass(frozen=True)
class Report:
    """The forecasts asked for so far, scored as issued. Warm-up and ``fit`` are not counted."""

    metrics: pd.DataFrame
    """Rows ``base`` and ``adapted``, with the columns of a backtest."""
    recent: pd.DataFrame
    """The same with a memory of about ten horizons: is it still helping?"""
    by_series: pd.DataFrame
    """Each series' ``base`` and ``adapted`` MSE, its ``gain`` and ``recent gain`` in %, and its statuses."""
    weights: pd.Series
    """The share of each adapter, and of the base, in the mean; averaged over series and leads."""
    statuses: pd.Series
    """How many forecasts had each status. All but the first two are fallbacks to the base."""
    expired: int
    """How many series were forgotten after ``expire_after`` steps of silence."""

    def _lines(self) -> list[str]:
        return [f"{self.expired:,} series expired."] if self.expired else []

    def _sections(self) -> list[tuple[str, pd.DataFrame]]:
        return [
            ("Errors so far", self.metrics),
            ("Recent errors", self.recent),
            ("Weights", self.weights.to_frame("").T),
            ("Forecasts by status", self.statuses.to_frame("").T),
        ]

    def __repr__(self) -> str:
        return as_text(self._lines(), self._sections())

    def _repr_html_(self) -> str:
        return as_html(self._lines(), self._sections())


def report(stream: Stream) -> Report:
    """Scores what has arrived since the last review, so call it in a transaction that is undone."""
    store = stream.store
    running = stream.metrics
    slots = store.index.started
    weights = stream.combiner.shares(slots).mean(0).nan_to_num().tolist()
    running.score(early=True)
    sums = running.peek("sums")[slots]
    # The running sums cannot know the unit of MASE, which is taken from the history held now.
    season = store.grid.metric_season
    for rows in torch.arange(len(slots), device=slots.device).split(256) if len(slots) else ():
        series = store.latest(slots[rows])
        values = store.values(series.slot, series.cutoff, int(series.length.max()), series.oldest)
        unit = (values[:, season:] - values[:, :-season]).abs().nanmean(1)[:, None, None]
        sums[rows, ..., TERMS.index("scaled")] *= (1 / unit).nan_to_num(0.0, 0.0)
        sums[rows, ..., TERMS.index("scalable")] *= unit > 0
    table = sums.cpu().numpy()
    labels = [status.label for status in Status]
    names = pd.Index([key.name for key in store.keys(slots)], tupleize_cols=False)
    base, adapted, recent_base, recent = (
        metrics(part, names)["mse"] for part in table.reshape(-1, 4, len(TERMS)).swapaxes(0, 1)
    )
    by_series = {
        "base": base,
        "adapted": adapted,
        "gain": percent_gain(adapted, base),
        "recent gain": percent_gain(recent, recent_base),
    }
    return Report(
        metrics(table[:, 0].sum(0), FORECASTS),
        metrics(table[:, 1].sum(0), FORECASTS),
        pd.DataFrame(by_series | dict(zip(labels, running["counts"][slots].T.cpu().numpy(), strict=True))),
        pd.Series([*weights, 1 - sum(weights)], [*stream.combiner.experts, "base"]),
        pd.Series(running["total counts"].cpu().numpy(), labels),
        int(stream.expiry["expired"]),
    )
