from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tta_plugin import TTAPredictor
from tta_plugin.backbones.precision import in_bfloat16

from .helpers import frame

DF = frame(
    1e6 + 100 * np.sin(np.arange(96) * np.pi / 12)[None] + np.random.default_rng(0).normal(size=(1, 96))
)


def forecast(base, **arguments):
    return (
        TTAPredictor(base, "none", prediction_length=8, **arguments)
        .predict_df(DF)
        .loc[:, "0.1":"0.9"]
        .to_numpy()
    )


def set_faster(monkeypatch, is_faster):
    monkeypatch.setattr("tta_plugin.backbones.precision.bfloat16_is_faster", lambda device: is_faster)


def require_small_change(base, monkeypatch, share):
    expected = forecast(base)
    set_faster(monkeypatch, True)
    assert 0 < np.abs(forecast(base, autocast=True) - expected).mean() < share * DF["y"].std()
    assert not torch.is_autocast_enabled("cpu")
    np.testing.assert_array_equal(forecast(base), expected)
    set_faster(monkeypatch, False)
    np.testing.assert_array_equal(forecast(base, autocast=True), expected)


@pytest.mark.parametrize("name", ["chronos-bolt-tiny", "chronos-2"])
def test_a_high_level_that_varies_little_survives(name, pipeline, monkeypatch):
    require_small_change(pipeline(name), monkeypatch, 0.01)


def test_a_two_sided_adapter_still_learns(pipeline, monkeypatch):
    def change(autocast):
        model = TTAPredictor(
            pipeline("chronos-bolt-tiny"),
            "dbcm",
            prediction_length=8,
            guard=False,
            warmup=4,
            autocast=autocast,
        )
        found = model.predict_df(DF)
        return found["mean"] - found["base"]

    set_faster(monkeypatch, True)
    assert np.corrcoef(change(True), change(False))[0, 1] > 0.9


def test_a_base_that_sees_raw_units_keeps_its_precision(monkeypatch):
    set_faster(monkeypatch, True)
    with pytest.warns(UserWarning, match="autocast has no effect"):
        found = forecast(lambda context: (context.mT @ torch.eye(512)[:, -8:]).mT, autocast=True)
    np.testing.assert_allclose(found[:, 4], DF["y"][-8:], atol=0.1)


def test_another_thread_that_uses_the_model_stays_in_float32(monkeypatch):
    set_faster(monkeypatch, True)
    layer, values = torch.nn.Linear(2, 2), torch.ones(1, 2)
    with in_bfloat16([layer], values.device), ThreadPoolExecutor() as other:
        assert layer(values).dtype == torch.bfloat16
        assert other.submit(layer, values).result().dtype == torch.float32
