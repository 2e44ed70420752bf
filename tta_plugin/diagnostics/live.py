"""The report of a predictor that is running."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from ..combine.chain import Status
from ..scores import ADAPTED, AVERAGE, BASE, METRICS, SCALED, TERMS, as_loss, losses, metrics, require_metric
from ..stream.output import with_leader
from ..stream.stream import Stream
from .wording import as_html, as_text, failure_lines, percent_gain


@dataclass(frozen=True, repr=False)
class Report:
    """The forecasts asked for so far, scored as issued. Warm-up and ``fit`` are not counted."""

    metrics: pd.DataFrame
    """Rows ``base`` and ``adapted``, with the columns of a backtest.

    Several bases each have a row too, and so has their plain ``average``.
    """
    recent: pd.DataFrame
    """The same with a memory of about ten horizons: is it still helping?"""
    by_series: pd.DataFrame
    """Each series' ``base`` and ``adapted`` metric, its ``gain`` and ``recent gain`` in %, and its statuses.

    The status ``adapted`` is counted under ``adapted forecasts``.
    With several bases, it also has its ``leader``: the one that its corrections start from.
    """
    weights: pd.Series
    """The share of each adapter, and of each base, in the mean; averaged over series and leads."""
    statuses: pd.Series
    """How many forecasts had each status. All but the first two are fallbacks to the base."""
    expired: int
    """How many series were forgotten after ``expire_after`` steps of silence."""
    failures: pd.Series
    """If there are several bases: how many forecasts each failed to give."""
    metric: str
    """The one that the verdict and ``by_series`` use."""
    sums: np.ndarray
    """``(2, forecasts, terms)``: what ``metrics`` and ``recent`` are made of."""

    @property
    def verdict(self) -> str:
        """Whether adapting has helped so far, and whether it still does."""
        losses = (as_loss(table[self.metric], self.metric) for table in (self.metrics, self.recent))
        so_far, recently = (percent_gain(loss[ADAPTED], loss[BASE]) for loss in losses)
        if not np.isfinite(so_far):
            return "No forecast has been scored yet."
        words = METRICS[self.metric].words
        return f"The gain in the {words} is {so_far:+.1f}% so far, and {recently:+.1f}% recently."

    def _lines(self) -> list[str]:
        expired = [f"{self.expired:,} series expired."] * bool(self.expired)
        return [self.verdict, *expired, *failure_lines(self.failures)]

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


def report(stream: Stream, metric: str) -> Report:
    """Scores what has arrived since the last review, so call it in a transaction that is undone."""
    require_metric(metric)
    store = stream.store
    running = stream.metrics
    slots = store.index.started
    several = stream.bases.several
    standings = stream.standings
    running.score(early=True)
    sums = running.peek("sums")[slots]
    # The running sums cannot know the unit of MASE, which is taken from the history held now.
    season = store.grid.metric_season
    for rows in torch.arange(len(slots), device=slots.device).split(256) if len(slots) else ():
        series = store.latest(slots[rows])
        values = store.values(series.slot, series.cutoff, int(series.length.max()), series.oldest)
        unit = (values[:, season:] - values[:, :-season]).abs().nanmean(1)[:, None, None]
        for name in SCALED:
            sums[rows, ..., TERMS.index(name)] *= (1 / unit).nan_to_num(0.0, 0.0)
        sums[rows, ..., TERMS.index("scalable")] *= unit > 0
    forecasts = pd.Index([BASE, ADAPTED, *several, *[AVERAGE] * bool(several)])
    table = sums[:, :, [running.names.index(name) for name in forecasts]].cpu().numpy()
    labels = [status.label for status in Status]
    names = pd.Index([key.name for key in store.keys(slots)], tupleize_cols=False)
    base, adapted, recent_base, recent = (
        pd.Series(losses(part, metric), names)
        for part in table[:, :, :2].reshape(-1, 4, len(TERMS)).swapaxes(0, 1)
    )
    by_series = {
        "base": base,
        "adapted": adapted,
        "gain": percent_gain(adapted, base),
        "recent gain": percent_gain(recent, recent_base),
    }
    failures = []
    if standings is not None:
        by_series["leader"] = np.array(several)[standings.peek("leader")[slots].cpu().numpy()]
        failures = standings.peek("failures").tolist()
    counts = pd.DataFrame(running["counts"][slots].cpu().numpy(), names, labels)
    return Report(
        metrics(table[:, 0].sum(0), forecasts),
        metrics(table[:, 1].sum(0), forecasts),
        pd.DataFrame(by_series | dict(counts.rename(columns={ADAPTED: "adapted forecasts"}).items())),
        weights_table(stream, _shares(stream, slots).mean(0).nan_to_num()[None].cpu().numpy())
        .iloc[0]
        .rename(None),
        pd.Series(running["total counts"].cpu().numpy(), labels),
        int(stream.expiry["expired"]),
        pd.Series(failures, several, np.int64),
        metric,
        table.sum(0),
    )


def weights_table(stream: Stream, shares: np.ndarray) -> pd.DataFrame:
    """From ``(rows, experts)``. One base is no expert, and has what the adapters leave."""
    table = pd.DataFrame(shares, columns=list(stream.combiner.experts), dtype=float)
    return table if stream.bases.several else table.assign(**{BASE: 1 - table.sum(axis=1)})


def _shares(stream: Stream, slots: torch.Tensor) -> torch.Tensor:
    """``(series, experts)``: their weights in each series' next forecast."""
    applies = torch.ones(
        len(slots), stream.task.horizon, len(stream.experts), dtype=torch.bool, device=slots.device
    )
    if stream.standings is None:
        return stream.combiner.shares(slots, applies)
    admitted = stream.standings.admitted(slots)
    shares = stream.combiner.shares(slots, torch.cat([applies, admitted], 2))
    return with_leader(shares, stream.standings.peek("leader")[slots] - admitted.shape[2])
