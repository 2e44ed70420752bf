"""Floors, ceilings, counts, and calibration that does no harm."""

import numpy as np
import pytest
import torch

from tta_plugin import TTAPredictor, backtest
from tta_plugin.backbones import Backbone, Forecast

from .helpers import frame

LEVELS = [f"0.{digit}" for digit in range(1, 10)]


class Normal(Backbone):
    """A fixed normal distribution."""

    prediction_length = 8
    context_length = 24

    def __init__(self, mean, deviation):
        self.mean = mean
        self.deviation = deviation

    def forecast(self, contexts):
        mean = torch.full((len(contexts), 8), float(self.mean))
        return Forecast(
            mean, mean[..., None] + self.deviation * torch.special.ndtri(torch.tensor(contexts.levels))
        )


def kept(base, values, windows=40, **options):
    return backtest(
        TTAPredictor(base, **options), frame(values), n_windows=windows, keep_forecasts=True
    ).forecasts


def test_counts_get_whole_quantiles_that_are_never_negative_and_cover():
    values = np.random.default_rng(0).poisson(0.4, (8, 600)).astype(float)
    values[0] += 0.25
    table = kept(Normal(0.4, 0.7), values)
    counts = table[table["unique_id"] != "s0"]
    assert table[LEVELS].min(axis=None) == 0
    assert (counts[LEVELS] % 1 == 0).all(axis=None)
    assert (counts["mean"] % 1 > 0).all()
    assert (table.query("unique_id == 's0'")["0.9"] % 1 > 0).all()
    assert counts["y"].between(counts["0.1"], counts["0.9"]).mean() > 0.8
    assert (kept(Normal(0.4, 0.7), values, counts=False)["0.9"] % 1 > 0).all()


def test_a_series_that_saturates_stays_under_its_ceiling_until_it_passes_it():
    values = np.random.default_rng(0).normal(97, 4, (2, 600))
    values[0, :500] = values[0, :500].clip(max=100)
    table = kept(Normal(101, 4), values)
    highest = table.groupby(["unique_id", "cutoff"])[["mean", *LEVELS]].max().max(axis=1)
    passed = frame(values)["ds"][500 + (values[0, 500:] > 100).argmax()]
    assert highest["s0"][highest["s0"].index < passed].max() == 100
    assert highest["s0"][passed:].min() > 100 < highest["s1"].min()


@pytest.mark.parametrize(
    ("series", "windows"),
    [(1, 10), pytest.param(8, 10, marks=pytest.mark.slow), pytest.param(3, 100, marks=pytest.mark.slow)],
)
def test_calibration_costs_a_calibrated_base_next_to_nothing(series, windows):
    losses = []
    for seed in range(4):
        df = frame(np.random.default_rng(seed).normal(size=(series, 1200)))
        losses.append(backtest(TTAPredictor(Normal(0, 1)), df, n_windows=windows).metrics["wql"])
    base, adapted = np.mean(losses, 0)
    assert adapted < 1.007 * base


@pytest.mark.slow
def test_heavy_tails_are_covered_at_service_levels():
    values = np.random.default_rng(0).standard_t(3, (12, 2400))
    table = (
        kept(Normal(0, 1.28), values, windows=250, quantile_levels=[0.95, 0.99])
        .groupby("unique_id")
        .tail(1400)
    )
    assert (table["y"] <= table["0.95"]).mean() == pytest.approx(0.95, abs=0.01)
    assert (table["y"] <= table["0.99"]).mean() == pytest.approx(0.99, abs=0.007)  # the base covers 0.971
