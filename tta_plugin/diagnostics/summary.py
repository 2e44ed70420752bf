"""What a backtest found, as tables and sentences."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ..data.columns import some
from ..scores import ADAPTED, BASE, COUNT, METRICS, NAIVE, TERMS, as_loss, losses, metrics
from .groups import Grouping
from .luck import FEWEST_UNITS, NO_INTERVAL, Units, in_blocks
from .scoreboard import Scoreboard
from .wording import as_html, as_text, failure_lines, percent_gain

NOTABLE = 0.01
"""A metric is worse only if it grew by this share or, for the bias and the coverage, by so much."""


@dataclass(frozen=True, repr=False)
class BacktestScores:
    """Gains are in % of the base's ``metric``, and positive where adapting helped."""

    predictor: Any
    """The copy that ran, which has seen all the data and is ready to deploy."""
    metric: str
    """The column of ``metrics`` that the verdict, the gains and the plots use."""
    forecasts: Any
    """If kept: the columns of ``predict_df`` and the actuals."""
    seconds: pd.Series
    """The time in the base's frozen forecasts, and in each run's adapting."""
    statuses: pd.Series
    """How many forecasts had each status."""
    weights: pd.DataFrame
    """By cutoff: the share of each adapter, and of each base, in the mean."""
    failures: pd.Series
    """If there are several bases: how many forecasts each failed to give."""
    _boards: dict[str, Scoreboard]
    _series: pd.Index
    _leads: pd.Index
    _groups: dict[Hashable, Grouping]
    """Of the series, by each column that is constant within them."""
    _labels: dict[Hashable, pd.Index]
    """Of the boards' sums, by each column that is not."""
    _cutoffs: pd.Index
    """The distinct ones, in time order."""
    _overlap: int
    """How many successive cutoffs share targets."""
    _correlation: float
    """Between the surprises of two series."""
    _last_windows: dict[str, np.ndarray]
    """By series, for the plots."""
    _columns: dict[str, np.ndarray] = field(default_factory=dict)

    @cached_property
    def summary(self) -> pd.DataFrame:
        """The metrics of every run and of the seasonal-naive control, with the gain and its 95% interval.

        The ``median gain`` is that of the series in the middle, so no large series decides it.
        """
        sums = np.array([board.by_lead.sum(0) for board in self._boards.values()])
        table = metrics(sums, pd.Index(self._boards))
        by_series = self.losses_in(self.by_series)
        table["median gain"] = percent_gain(by_series, by_series[[BASE]].to_numpy()).median().drop(BASE)
        loss = as_loss(table[self.metric], self.metric)
        table["gain"] = percent_gain(loss, loss[BASE]).drop(BASE)
        table[["from %", "to %"]] = [self._interval(name, self.metric) for name in table.index]
        return table

    @property
    def metrics(self) -> pd.DataFrame:
        """Each metric of ``base``, ``adapted`` and any compared adapter.

        Several bases each have a row too, and so has their plain ``average``.
        """
        return self.summary.drop(index=NAIVE)[list(METRICS)]

    @cached_property
    def by_series(self) -> pd.DataFrame:
        """Each series' ``gain``, and the metrics of each run, as in ``by_series["adapted", "mae"]``."""
        return self._table(lambda board: board.by_series, self._series)

    @cached_property
    def by_lead(self) -> pd.DataFrame:
        """Likewise by the steps from the cutoff."""
        return self._table(lambda board: board.by_lead, self._leads)

    def by(self, column: Hashable) -> pd.DataFrame:
        """Likewise by a column of the data, at the steps forecast. Many numbers are cut into five ranges."""
        labels = self._labels | {name: grouping.labels for name, grouping in self._groups.items()}
        if column not in labels:
            raise ValueError(f"The errors are kept by the columns {some(list(labels))}, not by {column!r}.")

        def sums(board: Scoreboard) -> np.ndarray:
            if column in board.by_group:
                return board.by_group[column]
            return pd.DataFrame(board.by_series).groupby(self._groups[column].codes).sum().to_numpy()

        table = self._table(sums, labels[column].rename(column))
        counts = sums(self._boards[BASE])[:, COUNT].astype(int)
        table.insert(1, "count", counts)
        return table[counts > 0]

    @cached_property
    def by_cutoff(self) -> pd.DataFrame:
        """Each run's summed errors as the ``metric`` counts them: squared, for the MSE."""
        term = TERMS.index(METRICS[self.metric].term)
        sums = {name: board.by_cutoff[:, term] for name, board in self._boards.items()}
        return pd.DataFrame(sums, self._cutoffs.rename("cutoff"))

    @property
    def losses_so_far(self) -> pd.DataFrame:
        """Each run's ``metric`` over all forecasts up to each cutoff."""
        table = {name: losses(board.by_cutoff.cumsum(0), self.metric) for name, board in self._boards.items()}
        return pd.DataFrame(table, self._cutoffs.rename("cutoff"))

    def losses_in(self, table: pd.DataFrame) -> pd.DataFrame:
        """Each run's ``metric`` in a table such as ``by_lead``, as a distance from its best value."""
        return as_loss(table.xs(self.metric, axis=1, level=1), self.metric)

    @property
    def reliability(self) -> pd.DataFrame:
        """Of a window's MSE minus the base's: the mean, how often it is positive, and its mean then."""
        count, base = self._boards[BASE].by_window.T
        rows = {}
        for name, board in self._boards.items():
            if name != BASE and name in self.seconds:
                regret = (board.by_window[:, 1] - base)[count > 0] / count[count > 0]
                harm = regret[regret > 0]
                rows[name] = np.array([regret.sum(), len(harm), harm.sum()]) / np.maximum(
                    1, [len(regret), len(regret), len(harm)]
                )
        return pd.DataFrame(rows, ["mean regret", "harm frequency", "harm severity"]).T

    @property
    def calibration(self) -> pd.DataFrame:
        """By level, the share of actuals at or below that quantile; NaN for a point forecast."""
        shares = {
            name: board.below / board.by_lead[:, COUNT].sum()
            if self.summary["coverage"].notna()[name]
            else np.nan
            for name, board in self._boards.items()
            if name != NAIVE
        }
        return pd.DataFrame(shares, pd.Index(self._boards[BASE].scorer.levels.numpy(), name="level"))

    @cached_property
    def verdict(self) -> str:
        """Whether adapting helped in the chosen ``metric``, and which others it made clearly worse."""
        worse = [name for name in METRICS if name != self.metric and self._is_worse(name)]
        table = self.summary
        changes = [f"{name} (from {table[name][BASE]:.3g} to {table[name][ADAPTED]:.3g})" for name in worse]
        return self._main_finding() + f" Clearly worse: {', '.join(changes)}." * bool(worse)

    def _main_finding(self) -> str:
        words = METRICS[self.metric].words
        gain, low, high = self.summary.loc[ADAPTED, "gain":]
        if np.isnan(self.summary["mse"][BASE]):
            return "Nothing could be scored: the actuals or the base's forecasts are missing."
        if self.summary.loc[[BASE, ADAPTED], self.metric].isna().any():
            return f"The {words} is undefined here: choose another metric."
        if np.isinf(gain):
            return "The base made no error, but the adapted forecast did."
        if not abs(gain) >= 0.05:
            return f"Adapting left the {words} as it was."
        change = f"Adapting {'lowered' if gain > 0 else 'raised'} the {words} by {abs(gain):.1f}%"
        if np.isnan(low):
            return f"{change}, but there are too few windows and series to tell whether that is luck."
        low, high = sorted(np.sign(gain) * np.array([low, high]))
        luck = "is unlikely to be" if low > 0 else "could be"
        return f"{change}, which {luck} luck (95% interval: {low:.1f}% to {high:.1f}%)."

    def _is_worse(self, metric: str) -> bool:
        base, adapted = as_loss(self.summary.loc[[BASE, ADAPTED], metric], metric)
        notable = NOTABLE * base if METRICS[metric].ideal is None else NOTABLE
        return bool(adapted - base > notable and self._interval(ADAPTED, metric)[1] < 0)

    def facts(self) -> list[str]:
        """What was run, and how far the verdict holds, as sentences."""
        gains = self.by_series["gain"].dropna()
        loss = as_loss(self.summary[self.metric], self.metric)
        bias = self.summary["bias"]
        counts = ", ".join(f"{count:,} {status}" for status, count in self.statuses.items() if count)
        facts = [
            f"It helped {(gains > 0).sum():,} of {len(self.by_series):,} series and harmed "
            f"{(gains < 0).sum():,}."
        ]
        if len(gains) > 1:
            facts.append(f"The series in the middle gained {gains.median():.1f}%.")
        if loss[NAIVE] < loss[ADAPTED]:
            facts.append("The seasonal-naive control has a lower error than the adapted forecast.")
        if np.isfinite(bias[BASE]):
            facts.append(f"The bias went from {bias[BASE]:+.1%} to {bias[ADAPTED]:+.1%}.")
        return [
            *facts,
            f"{self.statuses.sum():,} forecasts of {len(self.by_lead)} steps: {counts}.",
            f"The base took {self.seconds[BASE]:.1f} s, and adapting {self.seconds[ADAPTED]:.1f} s.",
            *failure_lines(self.failures),
        ]

    def _content(self) -> tuple[list[str], list[tuple[str, pd.DataFrame]]]:
        title = f"Errors, and the gain in {self.metric.upper()}"
        sections = [(title, self.summary), ("Harm per window", self.reliability)]
        if len(self.failures):
            sections.insert(1, ("Weights", self.weights.mean().to_frame("").T))
        return [repr(self.predictor), self.verdict, *self.facts()], sections

    def __repr__(self) -> str:
        return as_text(*self._content())

    def _repr_html_(self) -> str:
        return as_html(*self._content())

    def _table(self, sums: Callable[[Scoreboard], np.ndarray], index: pd.Index) -> pd.DataFrame:
        table = pd.concat({name: metrics(sums(board), index) for name, board in self._boards.items()}, axis=1)
        loss = self.losses_in(table)
        table.insert(0, "gain", percent_gain(loss[ADAPTED], loss[BASE]))
        return table

    def _interval(self, name: str, metric: str) -> np.ndarray:
        own = self._boards[name]
        base = self._boards[BASE]
        if name == BASE or (own.by_window[:, 0] != base.by_window[:, 0]).any():
            return NO_INTERVAL
        units = Units(in_blocks(own.by_cutoff, self._overlap), in_blocks(base.by_cutoff, self._overlap))
        if len(units) < FEWEST_UNITS:
            units = Units(own.by_series, base.by_series, self._correlation)
        return units.interval(metric)
