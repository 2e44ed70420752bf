"""Data on which a wrapper is apt to part from its library.

Each case makes two frames from a trial's, which differ only in the thing that it is about.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd

HISTORY_ONLY = ["available_mask", "past_label"]
"""The columns that the cases add. They are not known ahead."""


def blank_labels(data: pd.DataFrame, horizon: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each column of text is blank where the series is high. If there is none, one is added."""
    high = data["y"] > data.groupby("unique_id")["y"].transform("quantile", 0.7)
    labels = data.drop(columns="unique_id").select_dtypes(["object", "string"])
    if labels.columns.empty:
        labels = pd.DataFrame({"past_label": np.where(_age(data, horizon) % 3, "a", "b")}, data.index)
    return data.assign(**{name: labels[name].mask(high, None) for name in labels}), data


def masks(data: pd.DataFrame, horizon: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Some recent values are zeros that ``available_mask`` marks as not real."""
    masked = _age(data, horizon).isin([2, 3, 4, 9])
    zeroed = data.assign(y=data["y"].mask(masked, 0.0))
    return zeroed.assign(available_mask=1.0 - masked), zeroed


def gaps_at_the_end(data: pd.DataFrame, horizon: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The last three values before the cutoff are missing."""
    return data.assign(y=data["y"].mask(_age(data, horizon).between(0, 2))), data


def daily_data(data: pd.DataFrame, horizon: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The series trend, by days and by hours. Their steps have the same numbers, and so the same seeds."""
    place = data.groupby("unique_id").cumcount()
    spread = data.groupby("unique_id")["y"].transform("std")
    trending = data.assign(y=data["y"] + 10 * spread * place / place.max())
    daily, hourly = (trending.assign(ds=pd.to_datetime(18_000 + place, unit=unit)) for unit in ("D", "h"))
    return daily, hourly


def _age(data: pd.DataFrame, horizon: int) -> pd.Series:
    """The steps from each row to the cutoff."""
    return data.groupby("unique_id").cumcount(ascending=False) - horizon


CASES: dict[str, Callable[[pd.DataFrame, int], tuple[pd.DataFrame, pd.DataFrame]]] = {
    "blank labels": blank_labels,
    "masks": masks,
    "gaps at the end": gaps_at_the_end,
    "daily data": daily_data,
}
