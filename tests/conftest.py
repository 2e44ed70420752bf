import os
from functools import cache

import pytest
from hypothesis import Phase, settings

# Shrinking a failure of a whole backtest would take many minutes.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None, phases=[Phase.generate]
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def brief_training(request, monkeypatch):
    """The network's later trainings would take most of the tests' time."""
    if not request.node.get_closest_marker("full_training"):
        monkeypatch.setattr("tta_plugin.adapters.blend.network.RENEWAL", 2)


@pytest.fixture(scope="session")
def pipeline():
    """Loads a Chronos pipeline with its real weights, once."""
    from chronos import BaseChronosPipeline

    return cache(lambda name: BaseChronosPipeline.from_pretrained(f"amazon/{name}"))


@pytest.fixture(scope="session")
def benchmark_data():
    if not os.path.isdir(os.environ.get("TTA_PLUGIN_DATA", "")):
        pytest.skip("TTA_PLUGIN_DATA does not name the folder of benchmark data")
    from benchmarks import data

    return data
