from pathlib import Path

import numpy as np
import pytest

from .streams import STREAMS

RECORDED = np.load(Path(__file__).parent / "recorded_streams.npz")


@pytest.mark.parametrize("stream", STREAMS)
def test_forecasts_equal_the_recorded_ones(stream):
    np.testing.assert_allclose(stream(), RECORDED[stream.__name__], atol=1e-4, rtol=0)
