import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

from tta_plugin import TTAPredictor, plot_forecast

from .helpers import frame, last_value, predictor, waves

DF = frame(waves())


@pytest.mark.parametrize(
    "options",
    [
        {"adapter": "blend"},
        {"bounds": (0, 10), "lead_time": 3},
        {"guard": False, "calibrate": False},
        {"adapter": "none"},
        {"base": {"last": last_value, "naive": "seasonal-naive"}},
    ],
)
@pytest.mark.parametrize("cumulative", [False, True])
def test_effects_sum_to_the_change_and_change_nothing(options, cumulative):
    model = predictor(**options)
    plain = model.predict_df(DF, cumulative=cumulative)
    found = model.predict_df(DF, explain=True, cumulative=cumulative)
    np.testing.assert_allclose(
        found.filter(like="effect_").sum(axis=1), found["mean"] - found["base"], atol=1e-9
    )
    pd.testing.assert_frame_equal(found[plain.columns], plain)
    if options.get("adapter") != "none":
        assert model.report().statuses.sum() == 3
        assert found["effect_guard"].abs().mean() < 0.5 * (found["mean"] - found["base"]).abs().mean()


def test_a_bound_and_a_better_base_have_effects_of_their_own():
    bounded = predictor(bounds=(0, 10)).predict_df(DF, explain=True)
    assert (bounded["effect_bounds"] < 0).equals(bounded["mean"] == 10)
    several = predictor("none", {"last": last_value, "naive": "seasonal-naive"}).predict_df(DF, explain=True)
    assert several["effect_naive"].abs().sum() > 0.9 * (several["mean"] - several["base"]).abs().sum()


@pytest.mark.full_training
def test_a_planted_promotion_shows_in_the_network_s_effect():
    random = np.random.default_rng(0)
    promotion = random.random((4, 707)) < 0.15
    promotion[:, -7:] = np.arange(7) == 3
    df = frame(100 + 60 * promotion + random.normal(0, 4, promotion.shape), freq="D").assign(
        promotion=promotion.ravel()
    )
    ahead = df["ds"] > df["ds"].max() - pd.Timedelta("7D")
    model = TTAPredictor(lambda context: context.median(1, keepdim=True).values.expand(-1, 7, -1))
    found = model.predict_df(df[~ahead], df[ahead].drop(columns="y"), explain=True)
    effect = found["effect_Network"].to_numpy().reshape(4, 7)
    assert (effect[:, 3] > 40).all()
    assert np.abs(np.delete(effect, 3, 1)).max() < 6

    above, below = plot_forecast(found, "s1", df[df["unique_id"] == "s1"].set_index("ds")["y"]).axes
    np.testing.assert_allclose(above.lines[-1].get_ydata(), found["mean"][7:14])
    bars = next(each for each in below.containers if each.get_label() == "Network")
    np.testing.assert_allclose(bars.datavalues, effect[1])
    pyplot.close("all")
    with pytest.raises(ValueError, match="Choose one of the series"):
        plot_forecast(found)
