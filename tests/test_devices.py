"""What a CPU can show of the rules of other devices."""

import pytest
import torch
from gluonts.torch import SimpleFeedForwardEstimator
from torch.overrides import TorchFunctionMode

from tta_plugin.arrays import converted
from tta_plugin.backbones import as_backbone

from .helpers import PUBLISHED, entries, predictor, rolling, waves


class OnAnAppleGpu:
    """As much of a tensor as ``converted`` uses. Like one on such a device, it cannot become float64."""

    device = torch.device("mps")

    def to(self, device):
        assert device == torch.device("cpu")
        return torch.ones(2)


def test_values_are_moved_and_then_cast_or_cast_and_then_moved():
    assert converted(OnAnAppleGpu(), torch.zeros(1).double()).dtype == torch.float64
    made = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function is torch.Tensor.to:
                made.append((result.device.type, result.dtype))
            return result

    values, weight = torch.zeros(2).double(), torch.zeros(1, device="meta")
    with Watch():
        converted(values, weight)
    assert made == [("cpu", torch.float32), ("meta", torch.float32)]


def test_cudnn_is_off_only_while_an_rnn_needs_a_gradient():
    seen = set()

    class Recurrent(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = torch.nn.GRU(1, 1, batch_first=True)

        def forward(self, context):
            seen.add((context.requires_grad, torch.backends.cudnn.enabled))
            return self.rnn(context)[0][:, -8:]

    list(predictor("dbcm", Recurrent(), **PUBLISHED).predict(rolling(entries(waves(1))).input))
    assert seen == {(False, True), (True, False)}
    assert torch.backends.cudnn.enabled


@pytest.mark.filterwarnings("ignore")
def test_a_gluonts_predictor_is_read_for_this_machine_and_moves_whole(tmp_path, monkeypatch):
    estimator = SimpleFeedForwardEstimator(prediction_length=6)
    estimator.create_predictor(
        estimator.create_transformation(), estimator.create_lightning_module()
    ).serialize(tmp_path)
    with monkeypatch.context() as patch:  # the weights are marked as a GPU's
        patch.setattr("torch.serialization.location_tag", lambda storage: "cuda:63")
        weights = tmp_path / "prediction-net-state.pt"
        torch.save(torch.load(weights), weights)
    backbone = as_backbone(tmp_path)
    backbone.move(torch.device("meta"))
    assert backbone.predictor.device == backbone.device == torch.device("meta")
