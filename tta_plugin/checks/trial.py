"""A small seeded stream on which the promises are tried."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..adapters import AdapterChoice
from ..backbones.several import named_bases
from ..data.columns import Columns
from ..predictor import TTAPredictor

TOLERANCE = 1e-4
"""Two forecasts are equal if they differ by no more than this share of the series' deviation."""
CONTEXT = 24
HORIZON = 6
LENGTH = 220
START = pd.Period("2024-01-01 00:00", "h")

Window = tuple[str, int]
"""A series and how many of its steps are known."""


class BrokenPromise(AssertionError):
    """An adapter or a base failed a check."""


class TrialBase(torch.nn.Module):
    """A biased forecaster that scales with its input. It is left in training mode, where it would change."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(0, 1.2 / CONTEXT, CONTEXT).repeat(HORIZON, 1))
        self.steps = torch.nn.Buffer(torch.zeros(()))

    def forward(self, context: Tensor) -> Tensor:
        if self.training:
            self.steps.add_(1)
        return self.weight @ context


class SamplingBase(TrialBase):
    """The same, as the centre of random paths."""

    def forward(self, context: Tensor) -> Tensor:
        noise = torch.randn(len(context), 20, HORIZON, context.shape[2], device=context.device)
        return super().forward(context)[:, None] + noise * context.std(1, keepdim=True)[:, None]


def values_of(forecast: Any) -> np.ndarray:
    return np.asarray(forecast.samples if hasattr(forecast, "samples") else forecast.forecast_array)


def weights_of(base: Any) -> torch.nn.ModuleList:
    """The modules that hold the weights of a base, or of several."""
    backbones = (each.backbone for each in named_bases(base, None, Columns(), taken=()))
    return torch.nn.ModuleList(each.module for each in backbones if each.module is not None)


@dataclass(frozen=True)
class Trial:
    """An adapter on a seeded panel with gaps, uneven cutoffs, and series that join and leave.

    ``options`` are further arguments for ``TTAPredictor``, and ``make_base`` returns its base. A
    ``hierarchy`` among them has one level of the series ``"a"`` to ``"d"``.
    """

    adapter: AdapterChoice
    seed: int = 0
    options: dict[str, Any] = field(default_factory=dict)
    make_base: Callable[[], Any] = TrialBase

    @cached_property
    def panel(self) -> dict[str, np.ndarray]:
        random = np.random.default_rng(self.seed)
        time = np.arange(LENGTH)
        common = 0.2 * random.normal(size=LENGTH).cumsum()
        panel = {}
        for name in "abcd":
            values = (
                np.sin(2 * np.pi * (time / 12 + random.random())) + common + 0.2 * random.normal(size=LENGTH)
            )
            values[random.random(LENGTH) < 0.03] = np.nan
            outage = random.integers(LENGTH)
            values[outage : outage + 8] = np.nan
            panel[name] = (values + 3) * random.uniform(0.5, 20)
        for total in set(self.hierarchy.values()):
            members = [member for member, parent in self.hierarchy.items() if parent == total]
            panel[total] = np.sum([panel[member] for member in members], 0)
        return panel

    @property
    def hierarchy(self) -> dict[str, str]:
        return dict(self.options.get("hierarchy", {}))

    @property
    def lead_time(self) -> int:
        return int(self.options.get("lead_time", 0))

    def under(self, hierarchy: dict[str, str]) -> "Trial":
        """For a check with series of its own: with this hierarchy in place of its own, if it has one."""
        return replace(self, options=self.options | {"hierarchy": hierarchy}) if self.hierarchy else self

    @cached_property
    def windows(self) -> list[Window]:
        """Series by series, as GluonTS orders them."""
        random = np.random.default_rng(self.seed)
        ends = np.sort(random.choice(np.arange(140, LENGTH), 40, replace=False)).tolist()
        chosen = {"a": ends, "b": ends[::3], "c": ends[:22], "d": ends[15:]}
        return [(name, end) for name, series_ends in chosen.items() for end in series_ends]

    @cached_property
    def expected(self) -> dict[Window, np.ndarray]:
        """The forecasts of one plain call on all windows."""
        return self.run()

    def predictor(self, base: Any = None, **options: Any) -> TTAPredictor:
        options = {
            "prediction_length": HORIZON - self.lead_time,
            "context_length": CONTEXT,
            "warmup": 12,
            **options,
        }
        return TTAPredictor(
            self.make_base() if base is None else base, self.adapter, **options | self.options
        )

    def run(
        self,
        windows: Iterable[Window] | None = None,
        predictor: TTAPredictor | None = None,
        panel: dict[str, np.ndarray] | None = None,
    ) -> dict[Window, np.ndarray]:
        """The mean and quantiles, or the paths, of each window, from one ``predict`` call."""
        windows = list(self.windows if windows is None else windows)
        panel = panel or self.panel
        entries = [{"item_id": name, "start": START, "target": panel[name][:end]} for name, end in windows]
        forecasts = (predictor or self.predictor()).predict(entries)
        return {window: values_of(forecast) for window, forecast in zip(windows, forecasts, strict=True)}

    def ticks(self) -> list[list[Window]]:
        """The windows at each cutoff, in time order."""
        return [
            [window for window in self.windows if window[1] == end]
            for end in sorted({end for _, end in self.windows})
        ]

    def require_equal(
        self, found: dict[Window, np.ndarray], expected: dict[Window, np.ndarray], promise: str
    ) -> None:
        for (name, end), forecast in found.items():
            difference = np.abs(forecast - expected[name, end]).max() / np.nanstd(self.panel[name])
            if not difference <= TOLERANCE:
                raise BrokenPromise(
                    f"{promise}: series {name!r} after {end} steps moved by {difference:.2g} of its scale "
                    f"(seed {self.seed}, options {self.options})."
                )
