"""The library's promises, as checks that run on any adapter and any base.

>>> check_adapter(MyAdapter())
>>> check_backbone(my_model, prediction_length=24)

or, one pytest case each::

    @pytest.mark.parametrize("promise", PROMISES)
    def test_promise(promise):
        promise(Trial(MyAdapter()))
"""

from .adapters import PROMISES, check_adapter
from .backbones import CONFORMANCE, BackboneTrial, check_backbone
from .trial import BrokenPromise, Trial

__all__ = [
    "CONFORMANCE",
    "PROMISES",
    "BackboneTrial",
    "BrokenPromise",
    "Trial",
    "check_adapter",
    "check_backbone",
]
