"""What a backtest found, as tables and sentences."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ..predictor import TTAPredictor
from ..scores import ADAPTED, BASE, COUNT, NAIVE, metrics
from .scoreboard import Scoreboard
from .wording import as_html, as_text, failure_lines, percent_gain

RESAMPLES = 2000
FEWEST_BLOCKS = 5


@dataclass(frozen=True, repr=False)
class BacktestScores:
    """Gains are in % of the base's MSE, and positive where adapting helped."""

    predictor: TTAPredictor
    """The copy that ran, which has seen all the data and is ready to deploy."""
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
    _cutoffs: pd.Index
    """The distinct ones, in time order."""
    _moment: np.ndarray
    """Each window's place among them."""
    _overlap: int
    """How many successive cutoffs share targets."""
    _last_windows: dict[str, np.ndarray]
    """By series, for the plots."""
    _columns: dict[str, np.ndarray] = field(default_factory=dict)

    @cached_property
    def summary(self) -> pd.DataFrame:
        """The metrics of every run and of the seasonal-naive control, with the gain and its 95% interval."""
        table = metrics(
            np.array([board.by_lead.sum(0) for board in self._boards.values()]), pd.Index(self._boards)
        )
        table["gain"] = percent_gain(table["mse"], table["mse"][BASE]).drop(BASE)
        table[["from %", "to %"]] = [self._interval(name) for name in table.index]
        return table

    @property
    def metrics(self) -> pd.DataFrame:
        """The MSE, MAE, MASE, WQL and coverage of ``base``, ``adapted`` and any compared adapter.

        Several bases each have a row too, and so has their plain ``average``.
        """
        return self.summary.drop(index=NAIVE).loc[:, :"coverage"]

    @cached_property
    def by_series(self) -> pd.DataFrame:
        """Each series' ``gain``, and the metrics of each run, as in ``by_series["adapted", "mae"]``."""
        keys = self._boards[BASE].truth.panel.keys
        return self._table(
            "by_series", pd.Index([key.name for key in keys], name="series", tupleize_cols=False)
        )

    @cached_property
    def by_lead(self) -> pd.DataFrame:
        return self._table("by_lead", pd.RangeIndex(1, len(self._boards[BASE].by_lead) + 1, name="lead"))

    @cached_property
    def by_cutoff(self) -> pd.DataFrame:
        """Each run's summed squared error."""
        sums = {
            name: np.bincount(self._moment, board.by_window[:, 1]) for name, board in self._boards.items()
        }
        return pd.DataFrame(sums, self._cutoffs.rename("cutoff"))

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

    @property
    def verdict(self) -> str:
        """Whether adapting helped, in one sentence."""
        gain, low, high = self.summary.loc[ADAPTED, "gain":]
        if np.isnan(self.summary["mse"][BASE]):
            return "Nothing could be scored: the actuals or the base's forecasts are missing."
        if not abs(gain) >= 0.05 or np.isinf(gain):
            return (
                "Adapting left the mean squared error as it was."
                if not np.isinf(gain)
                else "The base made no error, but the adapted forecast did."
            )
        change = f"Adapting {'lowered' if gain > 0 else 'raised'} the mean squared error by {abs(gain):.1f}%"
        if np.isnan(low):
            return f"{change}, but there are too few windows to tell whether that is luck."
        low, high = sorted(np.sign(gain) * np.array([low, high]))
        luck = "is unlikely to be" if low > 0 else "could be"
        return f"{change}, which {luck} luck (95% interval: {low:.1f}% to {high:.1f}%)."

    def facts(self) -> list[str]:
        """What was run, and how far the verdict holds, as sentences."""
        gains = self.by_series["gain"].dropna()
        mse = self.summary["mse"]
        counts = ", ".join(f"{count:,} {status}" for status, count in self.statuses.items() if count)
        facts = [
            f"It helped {(gains > 0).sum():,} of {len(self.by_series):,} series and harmed "
            f"{(gains < 0).sum():,}.",
            f"{self.statuses.sum():,} forecasts of {len(self.by_lead)} steps: {counts}.",
            f"The base took {self.seconds[BASE]:.1f} s, and adapting {self.seconds[ADAPTED]:.1f} s.",
            *failure_lines(self.failures),
        ]
        if mse[NAIVE] < mse[ADAPTED]:
            facts.insert(1, "The seasonal-naive control has a lower error than the adapted forecast.")
        return facts

    def _content(self) -> tuple[list[str], list[tuple[str, pd.DataFrame]]]:
        sections = [("Errors, and the gain in MSE", self.summary), ("Harm per window", self.reliability)]
        if len(self.failures):
            sections.insert(1, ("Weights", self.weights.mean().to_frame("").T))
        return [repr(self.predictor), self.verdict, *self.facts()], sections

    def __repr__(self) -> str:
        return as_text(*self._content())

    def _repr_html_(self) -> str:
        return as_html(*self._content())

    def _table(self, grouping: str, index: pd.Index) -> pd.DataFrame:
        runs = {name: metrics(getattr(board, grouping), index) for name, board in self._boards.items()}
        table = pd.concat(runs, axis=1)
        table.insert(0, "gain", percent_gain(runs[ADAPTED]["mse"], runs[BASE]["mse"]))
        return table

    def _interval(self, name: str) -> np.ndarray:
        """A circular block bootstrap over cutoffs. Series are drawn together, because they err together."""
        errors = self.by_cutoff[[name, BASE]].to_numpy()
        count = len(errors)
        length = max(2 * self._overlap - 1, round(count ** (1 / 3)))
        same_windows = (self._boards[name].by_window[:, 0] == self._boards[BASE].by_window[:, 0]).all()
        if name == BASE or not same_windows or count < FEWEST_BLOCKS * length:
            return np.full(2, np.nan)
        totals = np.vstack([np.zeros(2), errors, errors[:length]]).cumsum(0)
        blocks = totals[length : length + count] - totals[:count]
        drawn = blocks[np.random.default_rng(0).integers(count, size=(RESAMPLES, count // length))].sum(1)
        with np.errstate(all="ignore"):
            return np.quantile(percent_gain(*drawn.T), [0.025, 0.975])
