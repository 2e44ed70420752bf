"""What keeps large panels within bounds, counted and not timed."""

import numpy as np
import pytest
from torch.overrides import TorchFunctionMode

from tta_plugin import DBCM, TTAPredictor, backtest
from tta_plugin.checks import PROMISES, Trial

from .helpers import PUBLISHED, entries, frame, last_value, predictor, waves


@pytest.fixture
def crowded(monkeypatch):
    """Limits that a handful of series exceed."""
    monkeypatch.setattr("tta_plugin.stream.pending.WAITING_VALUES", 40)
    monkeypatch.setattr("tta_plugin.combine.combiner.ERRORS_PER_PART", 1)
    monkeypatch.setattr("tta_plugin.adapters.blend.ridge.ROWS_PER_BATCH", 1)
    monkeypatch.setattr("tta_plugin.adapters.blend.ridge.SERIES_PER_FIT", 2)
    monkeypatch.setattr("tta_plugin.stream.store.VALUES_PER_BATCH", 100)


@pytest.mark.parametrize("promise", PROMISES[:-1], ids=lambda promise: promise.__name__)
@pytest.mark.slow
def test_the_promises_hold_for_a_panel_that_is_thinned_and_read_in_parts(promise, crowded):
    promise(Trial("blend"))


def test_a_thinned_panel_still_learns_and_sees_every_hour(crowded):
    result = backtest(predictor("blend"), frame(waves(6, 900)), n_windows=500, step=1)
    assert result.summary["gain"]["adapted"] > 80
    waiting = result.predictor.get_state()[0]["pending:ResidualRidge/gap"]
    assert set(waiting) == {11}


def test_a_series_takes_under_25_kb_beside_its_history_and_pending_windows():
    model = TTAPredictor("seasonal-naive", prediction_length=24, warmup=0)
    model.predict_df(frame(waves(200, 100)))
    arrays = model.get_state()[0]
    own = [array for name, array in arrays.items() if len(array.shape) and len(array) >= 200]
    assert sum(array.nbytes for array in own) < 200 * 25_000
    assert len(arrays["history/cells"]) == 200 * 100


class HostReads(TorchFunctionMode):
    """Counts the calls that would wait for a GPU."""

    NAMES = ("item", "tolist", "cpu", "nonzero", "equal", "unique", "__bool__", "__int__", "__float__")
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += getattr(function, "__name__", "") in self.NAMES
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("adapter", ["blend", "dbcm"])
def test_the_host_is_not_consulted_for_each_window(adapter):
    def reads(series, step):
        dataset = entries(waves(1, 300).repeat(series, 0))
        with HostReads() as counter:
            backtest(predictor(adapter, warmup=0), dataset, n_windows=96 // step, step=step)
        return counter.count

    assert reads(series=12, step=1) < 1.5 * reads(series=2, step=3)


@pytest.mark.parametrize(("base_stride", "most"), [(12, 2.5), (None, 3)])
def test_two_sided_training_sends_few_windows_through_the_base(base_stride, most):
    rows = []

    def base(context):
        rows.append(len(context))
        return last_value(context)

    adapter = DBCM(base_stride=base_stride)
    result = backtest(predictor(adapter, base, **PUBLISHED), frame(waves(3, 400)), n_windows=200, step=1)
    assert most - 0.5 < sum(rows) / 600 < most
    assert np.abs(result.predictor.get_state()[0]["adapter:DBCM/input.map"]).max() > 0
