import numpy as np
import pandas as pd
import pytest
from gluonts.dataset.pandas import PandasDataset
from gluonts.ev.metrics import MSE
from gluonts.evaluation import Evaluator, backtest_metrics
from gluonts.model import Predictor, evaluate_model

from tta_plugin import TTAPredictor

from .helpers import START, arrays, entries, frame, last_value, predictor, rolling, waves


def mse(model, test_data):
    return evaluate_model(model, test_data=test_data, metrics=[MSE()]).iloc[0, 0]


@pytest.mark.parametrize("distance", [1, 5, 30])
@pytest.mark.parametrize("max_history", [None, 60])
@pytest.mark.parametrize("multivariate", [False, True])
def test_it_improves_on_the_base(distance, max_history, multivariate):
    values = waves(3, 1400)
    values[0, ::37] = np.nan
    dataset = [{"start": START, "target": values}] if multivariate else entries(values)
    test_data = rolling(dataset, windows=40, distance=distance, max_history=max_history)
    assert mse(predictor("blend"), test_data) < 0.8 * mse(predictor("none"), test_data)


def test_forecasts_come_in_input_order_with_their_ids_and_starts():
    test_data = rolling(
        PandasDataset.from_long_dataframe(frame(waves()), "unique_id", "ds", target="y", freq="h")
    )
    model = TTAPredictor(last_value, "none")
    assert isinstance(model, Predictor)
    for (entry, label), forecast in zip(test_data, model.predict(test_data.input), strict=True):
        assert (forecast.item_id, forecast.start_date) == (entry["item_id"], label["start"])
        np.testing.assert_allclose(forecast.mean, np.full(8, entry["target"][-1]), rtol=1e-6)
    assert model.prediction_length == 8


@pytest.mark.parametrize("max_history", [None, 60, 4])
def test_entries_without_ids_equal_named_ones(max_history):
    named, unnamed = (
        rolling(entries(waves(), named), max_history=max_history).input for named in (True, False)
    )
    np.testing.assert_allclose(
        arrays(predictor().predict(unnamed)), arrays(predictor().predict(named)), atol=1e-4
    )


def test_state_lasts_across_calls_without_ids():
    inputs = list(rolling(entries(waves(), named=False)).input)
    model, expected = predictor(), arrays(predictor().predict(inputs))
    for window in range(10):
        np.testing.assert_allclose(arrays(model.predict(inputs[window::10])), expected[window::10], atol=1e-4)


def test_with_one_window_per_series_the_warm_up_adapts():
    def score(**options):
        return backtest_metrics(entries(waves()), predictor("dbcm", **options), Evaluator(num_workers=0))[0][
            "MSE"
        ]

    assert score(warmup=0) == pytest.approx(score(warmup=0, calibrate=False, guard=False))
    assert score() < score(warmup=0)


def test_latecomers_replay_less_than_the_first_series():
    rows = []

    def base(context):
        rows.append(len(context))
        return last_value(context)

    forecasts = list(
        predictor(base=base).predict(entries([row[: 340 + index] for index, row in enumerate(waves(60))]))
    )
    assert 64 + 2 * 60 < sum(rows) < 8 * 60
    assert {forecast.info["status"] for forecast in forecasts} == {"adapted"}


def test_a_later_revision_does_not_reach_an_earlier_window():
    values = waves(1)[0]
    revised = values.copy()
    revised[299] += 3
    dataset = [
        {"item_id": 1, "start": START, "target": target}
        for target in (values[:299], values[:300], revised[:301])
    ]
    found = arrays(predictor("none", lambda x: x[:, -8:]).predict(dataset))[:, 0]
    np.testing.assert_allclose(found, [entry["target"][-8:] for entry in dataset], rtol=1e-6)


def test_a_series_later_within_the_step_is_not_seen_early():
    def first_series(values):
        starts = pd.Period("2024-01-01 00:00", "60min"), pd.Period("2024-01-01 00:15", "60min")
        dataset = [
            {"item_id": i, "start": starts[i], "target": values[i, :end]}
            for i in (0, 1)
            for end in range(270, 301)
        ]
        return arrays(predictor(["dbcm", "ridge"]).predict(dataset))[:31]

    values = waves(2)
    changed = values.copy()
    changed[1, 299] = 50
    np.testing.assert_array_equal(first_series(values), first_series(changed))


def test_the_users_arrays_are_left_alone():
    values = waves()
    values[0, 5] = np.inf
    values.flags.writeable = False
    assert np.isfinite(arrays(predictor("dbcm").predict(entries(values)))).all()


def test_a_second_backtest_needs_a_reset():
    model, test_data = predictor(), rolling(entries(waves()))
    first = mse(model, test_data)
    with pytest.raises(ValueError, match=r"reset\(\)"):
        mse(model, test_data)
    assert mse(model.reset(), test_data) == first


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (rolling(entries(waves())), "pass test_data.input"),
        (rolling(entries(waves()), horizon=9).input, "horizon is 9"),
        ([{"start": "2024", "target": [1.0]}], "pandas Period"),
        ([{"start": START, "target": []}], "must be"),
        (
            [{"start": START, "target": [1]}, {"start": pd.Period("2024", "D"), "target": [1]}],
            "one frequency",
        ),
        ([{"item_id": "a", "start": START, "target": [value]} for value in (1, 2)], "its own item_id"),
    ],
)
def test_bad_entries_name_the_cause(dataset, message):
    with pytest.raises(ValueError, match=message):
        predictor().predict(dataset)


def test_no_entries_give_no_forecasts():
    assert list(predictor().predict([])) == []
