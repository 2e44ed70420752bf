"""Which steps a predictor forecasts and what its bases are shown, from its arguments and the bases' own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .backbones import Backbone
from .backbones.several import NamedBase
from .config import LONGEST_HORIZON, Settings, require_count
from .data.covariates import Covariates
from .data.grid import Grid
from .stream.bases import Bases
from .stream.runner import Runner, context_for
from .stream.stream import Stream


@dataclass(frozen=True)
class Plan:
    """The fields after ``bases`` are arguments of ``TTAPredictor``."""

    bases: Sequence[NamedBase]
    prediction_length: int | None
    lead_time: int
    context_length: int | None
    season_length: int | None
    autocast: bool

    def lead_time_on(self, grid: Grid | None) -> int:
        return self.lead_time or max(each.backbone.own_lead_time(grid) for each in self.bases)

    def horizon(self, grid: Grid | None, channels: int, season: int) -> int:
        """By default, from the lead time to the last step that all bases reach by themselves."""
        if self.prediction_length:
            return self.prediction_length
        reaches = []
        for backbone in (each.backbone for each in self.bases):
            if own := backbone.own_horizon(self._context_for(backbone, season), channels):
                reaches.append(backbone.own_lead_time(grid) + own)
        horizon = min(reaches, default=0) - self.lead_time_on(grid)
        if horizon < 1:
            where = " beyond the lead time" if reaches else ""
            raise ValueError(
                f"This base has no horizon of its own{where}: pass prediction_length to TTAPredictor."
            )
        return horizon

    def handed_horizon(self, handed: Mapping[str, Backbone]) -> int | None:
        """That of the forecasts that were handed in, if no other is set and they start at the cutoff."""
        if (
            self.prediction_length
            or self.lead_time
            or any(each.backbone.prediction_length for each in self.bases)
        ):
            return self.prediction_length
        return min(each.prediction_length or 0 for each in handed.values())

    def test_horizon(self, dataset: Any, grid: Grid) -> int | None:
        """That of a GluonTS test set, whose windows include the lead time."""
        window = getattr(getattr(dataset, "test_data", None), "prediction_length", None)
        if window is None:
            return None
        lead_time = self.lead_time_on(grid)
        if window <= lead_time or self.prediction_length not in (None, window - lead_time):
            gap = f" after a lead time of {lead_time}, which the test set must include" * bool(lead_time)
            raise ValueError(
                f"The test set's horizon is {window}, but prediction_length is {self.prediction_length}{gap}."
            )
        return int(window - lead_time)

    def start(
        self,
        settings: Settings,
        grid: Grid,
        length: int | None,
        channels: int,
        covariates: Covariates,
        warms_up: bool,
        lead_time: int | None,
    ) -> Stream:
        """A new stream. ``length`` and ``lead_time`` are given if the data or a saved state fix them."""
        season = self.season_length or grid.season
        lead_time = self.lead_time_on(grid) if lead_time is None else lead_time
        length = length or self.horizon(grid, channels, season)
        horizon = lead_time + length
        require_count(
            "prediction_length" + " with the lead time" * bool(lead_time), horizon, most=LONGEST_HORIZON
        )
        alone = len(self.bases) == 1
        runners = {}
        for each in self.bases:
            each.backbone.require_leads(lead_time, length, grid)
            context_length = self._context_for(each.backbone, season)
            runners[each.name] = Runner(
                each.backbone, horizon, context_length, settings.levels, channels, alone, self.autocast
            )
        return Stream(Bases(runners), settings, grid, season, covariates, warms_up, lead_time)

    def _context_for(self, backbone: Backbone, season: int) -> int:
        return context_for(backbone, self.context_length, season, alone=len(self.bases) == 1)
