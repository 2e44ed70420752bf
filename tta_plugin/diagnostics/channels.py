"""DBCM's channel-space analysis: do the series' errors, corrections and drift share a few directions?"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

EPSILON = 1e-8
MOST_CHANNELS = 5000


@dataclass(frozen=True)
class ChannelSpace:
    """The principal directions across channels, strongest first."""

    shares: np.ndarray
    """``(channels,)``: the share of the variance that the first ``k`` explain; NaN if there is none."""
    directions: np.ndarray
    """``(channels, channels)``, as columns."""

    @classmethod
    def of(cls, signal: np.ndarray) -> "ChannelSpace":
        """From ``(channels, n)``. Each row is centred, and a NaN counts as its mean."""
        if len(signal) > MOST_CHANNELS:
            raise ValueError(f"There are {len(signal):,} channels, but the limit is {MOST_CHANNELS:,}.")
        centred = _centred(signal)
        values, vectors = np.linalg.eigh(centred @ centred.T)
        return cls(values[::-1].cumsum() / (values.sum() or np.nan), vectors[:, ::-1])

    def evr(self, k: int | None = None) -> float:
        """The explained variance ratio of ``k`` directions; by default EVR@30%."""
        return float(self.shares[: k or math.ceil(3 * len(self.shares) / 10)][-1])

    def rank(self, share: float = 0.9) -> float:
        """The fewest directions that explain this share; by default Rank@90."""
        return np.nan if np.isnan(self.shares[0]) else 1 + int((self.shares[:-1] < share).sum())

    def alignment(self, other: "ChannelSpace", k: int = 2) -> float:
        """1 if the first ``k`` directions span the same space; about ``k / channels`` by chance."""
        overlap = self.directions[:, :k].T @ other.directions[:, :k]
        return (
            np.nan
            if np.isnan(self.shares[0] + other.shares[0])
            else float(np.square(overlap).sum() / len(overlap))
        )


@dataclass(frozen=True)
class ChannelAnalysis:
    """Named signals in channel space."""

    spaces: dict[str, ChannelSpace]

    @classmethod
    def of(cls, residuals: np.ndarray, corrections: np.ndarray) -> "ChannelAnalysis":
        return cls({"residuals": ChannelSpace.of(residuals), "corrections": ChannelSpace.of(corrections)})

    @property
    def table(self) -> pd.DataFrame:
        """Each signal's measures, and its alignment with the first."""
        first = next(iter(self.spaces.values()))
        rows = {
            name: (space.evr(), space.evr(2), space.rank(), space.alignment(first))
            for name, space in self.spaces.items()
        }
        return pd.DataFrame(rows, ["EVR@30%", "EVR@2", "Rank@90", "alignment"]).T

    def plot(self) -> Any:
        """A matplotlib figure: the variance explained, and each signal's first direction."""
        from .plots import channel_spaces

        return channel_spaces(self.spaces)

    def __repr__(self) -> str:
        return self.table.to_string(float_format="{:.3g}".format)


def drift_descriptors(values: np.ndarray, length: int = 96, period: int = 24) -> dict[str, np.ndarray]:
    """Two families of ``(channels, windows, features)``, from standardised ``(channels, time)``."""
    windows = np.lib.stride_tricks.sliding_window_view(values, length, axis=1)
    mean = windows.mean(-1)
    centred = windows - mean[..., None]
    ramp = np.linspace(-0.5, 0.5, length)
    energy = np.square(centred).sum(-1)
    power = np.abs(np.fft.rfft(centred)[..., 1:]) ** 2
    bands = [np.log(band.sum(-1) + EPSILON) for band in np.array_split(power, 3, -1)]
    lags = [lag for lag in (1, period, 2 * period) if lag < length]
    echoes = [(centred[..., lag:] * centred[..., :-lag]).sum(-1) / (energy + EPSILON) for lag in lags]
    return {
        "low order": np.stack([mean, np.log(energy / length + EPSILON), windows @ ramp / (ramp @ ramp)], -1),
        "frequency": np.stack([(power.argmax(-1) + 1) / (length // 2), *bands, *echoes], -1),
    }


def drift_analysis(
    train: np.ndarray, test: np.ndarray, length: int = 96, period: int = 24
) -> ChannelAnalysis:
    """The drift of the test windows' descriptors from the training mean, and from each previous window."""
    source, found = (drift_descriptors(values, length, period) for values in (train, test))
    drift = {name: found[name] - np.nanmean(source[name], 1, keepdims=True) for name in found}

    def joined(families: list[np.ndarray]) -> ChannelSpace:
        parts = [_centred(family.reshape(len(family), -1)) for family in families]
        return ChannelSpace.of(np.hstack([part / (np.linalg.norm(part) or 1) for part in parts]))

    spaces = {name: joined([family]) for name, family in drift.items()} | {
        "all": joined(list(drift.values()))
    }
    return ChannelAnalysis(
        spaces
        | {"all, from the previous window": joined([np.diff(family, axis=1) for family in found.values()])}
    )


def _centred(signal: np.ndarray) -> np.ndarray:
    masked = np.ma.masked_invalid(np.asarray(signal, float))
    return (masked - masked.mean(1, keepdims=True)).filled(0)
