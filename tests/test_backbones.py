import numpy as np
import pandas as pd
import pytest
import torch

from tta_plugin import TTAPredictor
from tta_plugin.checks import BackboneTrial, BrokenPromise, check_backbone
from tta_plugin.stream import runner

from .helpers import PUBLISHED, START, arrays, entries, frame, last_value, predictor, rolling, waves


def test_seasonal_naive_repeats_the_last_value_seen_at_each_phase():
    values = np.arange(72.0)
    values[50] = np.nan
    (forecast,) = TTAPredictor("seasonal-naive", "none", prediction_length=30).predict(entries([values]))
    np.testing.assert_array_equal(forecast.mean, [48, 49, 26, *range(51, 72), 48, 49, 26, 51, 52, 53])


def test_a_function_gets_filled_raw_contexts_with_the_right_channels():
    shapes = set()

    def base(context):
        shapes.add(tuple(context.shape[1:]))
        assert context.isfinite().all()
        return context.mul_(2)[:, -8:]

    values = waves(3, 30)
    values[:, 3] = np.nan
    dataset = [{"item_id": "m", "start": START, "target": values}, *entries(values[:1])]
    multivariate, univariate = predictor("none", base).predict(dataset)
    assert shapes == {(48, 1), (48, 3)}
    np.testing.assert_allclose(multivariate.mean, 2 * values[:, -8:].T, rtol=1e-6)
    np.testing.assert_allclose(univariate.mean, 2 * values[0, -8:], rtol=1e-6)


@pytest.mark.parametrize(
    "base",
    [lambda x: last_value(x).detach(), lambda x: x.numpy()[:, -8:], lambda x: last_value(x).round()],
    ids=["detached", "numpy", "flat"],
)
def test_dbcm_uses_the_output_side_where_no_gradient_reaches_the_input(base):
    model = predictor("dbcm", base, **PUBLISHED)
    forecasts = list(model.predict(rolling(entries(waves())).input))
    assert "output side only: no gradient" in repr(model)
    assert forecasts[-1].info["status"] == "adapted"


def test_a_panel_larger_than_one_batch_learns_the_same(monkeypatch):
    test_data = rolling(entries(waves(5)), windows=12)
    expected = arrays(predictor("dbcm", guard=False).predict(test_data.input))
    monkeypatch.setitem(runner.POINTS_PER_BATCH, "cpu", 2 * 56)
    np.testing.assert_allclose(
        arrays(predictor("dbcm", guard=False).predict(test_data.input)), expected, atol=1e-4
    )


def test_a_function_has_the_horizon_of_its_output():
    model = TTAPredictor(lambda x: x[:, -5:], context_length=20)
    assert model.prediction_length == 5
    assert len(model.predict_df(frame(waves(2)))) == 10


def sampler(context):
    return context[:, None, -1:] + torch.randn(len(context), 50, 8, context.shape[2])


def test_samples_follow_the_corrected_quantiles_and_keep_their_ranks():
    dataset, state = entries(waves(2)), torch.get_rng_state()
    frozen = list(predictor("none", sampler).predict(dataset, output="samples"))
    adapted = list(predictor("ridge", sampler, output="samples").predict(dataset))
    quantiles = list(predictor("ridge", sampler).predict(dataset))
    assert torch.equal(torch.get_rng_state(), state)
    for before, after, corrected in zip(frozen, adapted, quantiles, strict=True):
        assert np.abs(after.samples - before.samples).max() > 0.3
        assert (np.diff(np.take_along_axis(after.samples, before.samples.argsort(0), 0), axis=0) >= 0).all()
        np.testing.assert_allclose(np.median(after.samples, 0), corrected["0.5"], atol=0.05)


def test_draws_depend_on_seed_id_and_cutoff_alone():
    dataset = entries(waves(2))

    def draw(dataset, **options):
        return list(predictor("none", sampler, output="samples", **options).predict(dataset))[-1].samples

    np.testing.assert_array_equal(draw(dataset), draw(dataset[1:]))
    assert not np.array_equal(draw(dataset), draw(dataset, seed=1))


def test_a_failure_of_the_base_is_reported_and_not_learned_from():
    def base(context):
        return torch.where(context[:, -1:] > 50, torch.nan, last_value(context))

    values = waves(2)
    values[1, -1] = 100
    table = predictor(["dbcm", "ridge"], base).predict_df(frame(values)).groupby("unique_id").first()
    assert table["status"].tolist() == ["adapted", "base failed"]
    assert np.isfinite(table.loc["s0", "mean"])


@pytest.mark.parametrize(
    ("base", "options", "message"),
    [
        (object(), {}, "cannot be a base"),
        ("seasonal", {}, "Unknown base"),
        (lambda x: x[..., 0], {}, r"must return \(batch, prediction_length, channels\)"),
        (lambda x: x[:, :3], {}, "forecasts 3 steps"),
        ("seasonal-naive", {"prediction_length": None}, "pass prediction_length"),
    ],
)
def test_a_bad_base_names_the_cause(base, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        predictor("none", base, **options).predict(entries(waves()))


def test_a_base_that_switches_its_own_mode_gets_the_old_one_back():
    class AlwaysDrops(torch.nn.Module):
        def forward(self, context):
            self.train()
            return context[:, -8:]

    base = AlwaysDrops().eval()
    predictor("none", base).predict_df(frame(waves(1, 60)))
    assert not base.training


@pytest.mark.parametrize(("wild", "expected"), [(0.0, 2.5), (1e9, 50 / 19)])
def test_a_sampling_base_gives_the_mean_of_its_samples_but_for_a_wild_one(wild, expected):
    def base(context):
        samples = torch.tensor([wild] + 14 * [0.0] + 5 * [10.0])
        return samples.view(1, 20, 1, 1).expand(len(context), -1, 8, 1)

    found = predictor("none", base).predict_df(frame([np.tile([0, 0, 10, 0], 20)]))
    np.testing.assert_allclose(found["mean"], expected)
    assert (found["0.5"] == 0).all()


def test_a_rare_sale_is_no_wild_sample():
    def base(context):
        return torch.tensor([8.0] + 19 * [0.0]).view(1, 20, 1, 1).expand(len(context), -1, 8, 1)

    found = predictor("none", base).predict_df(frame([np.tile([0] * 19 + [7], 4)]))
    np.testing.assert_allclose(found["mean"], 0.4)


@pytest.mark.parametrize("case", ["blank labels", "masks", "gaps at the end", "daily data"])
def test_the_conformance_checks_find_a_wrapper_that_parts_from_its_library(case):
    def library(trial):
        """The last value, as the wrapper has it, but moved by the one thing that the wrapper misses."""
        history = trial.history
        noticed = {
            "blank labels": "past_label" in history and history["past_label"].isna().any(),
            "masks": "available_mask" in history,
            "gaps at the end": history["y"].isna().any(),
            "daily data": pd.infer_freq(history["ds"].unique()) == "D",
        }
        last = history.groupby("unique_id")["y"].last().to_numpy()
        return {"mean": np.tile(last[:, None] + noticed[case], 8)}

    with pytest.raises(BrokenPromise, match=f"equals its library on {case}"):
        check_backbone(last_value, library, prediction_length=8)


def test_a_case_that_the_reference_refuses_or_ignores_is_left_out_with_a_warning():
    def refusing(trial):
        return {"mean": np.tile(trial.values[:, -1:], 8)}

    fixed = refusing(BackboneTrial(last_value, options={"prediction_length": 8}))
    for reference, reason in [(refusing, "gives no forecast"), (lambda trial: fixed, "takes no notice")]:
        with pytest.warns(UserWarning, match=f"Not compared on gaps at the end: the reference {reason}"):
            check_backbone(last_value, reference, cases=["gaps at the end"], prediction_length=8)
