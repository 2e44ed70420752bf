"""Moirai 1.x, MoE and 2.0, through the forward pass of uni2ts's own forecast classes."""

from typing import Any

from torch import Tensor
from uni2ts.model.moirai import MoiraiForecast, MoiraiModule
from uni2ts.model.moirai2 import Moirai2Forecast, Moirai2Module
from uni2ts.model.moirai_moe import MoiraiMoEForecast, MoiraiMoEModule
from uni2ts.transform.patch import DefaultPatchSizeConstraints

from ..arrays import converted
from ..data.covariates import Covariates, is_label_field
from ..data.grid import DAY, Grid
from . import unsupported
from .gaps import fill_gaps, has_begun, last_columns
from .isolation import seeded, true_gradients, twin
from .protocol import Backbone, Contexts, Forecast, in_parts

FAMILIES = {MoiraiModule: MoiraiForecast, MoiraiMoEModule: MoiraiMoEForecast, Moirai2Module: Moirai2Forecast}


def load(name: str, config: dict[str, Any]) -> Any:
    if "distr_output" not in config:
        return Moirai2Module.from_pretrained(name)
    return (MoiraiMoEModule if "d_ff" in config else MoiraiModule).from_pretrained(name)


def wrap(model: Any) -> Backbone:
    if isinstance(model, tuple(FAMILIES.values())):
        return Moirai(model, configured=True)
    for module, family in FAMILIES.items():
        if isinstance(model, module):
            settings = {"feat_dynamic_real_dim": 0, "past_feat_dynamic_real_dim": 0, "context_length": 1}
            forecast = family(prediction_length=1, target_dim=1, module=twin(model), **settings)
            return Moirai(forecast, configured=False)
    raise unsupported(model, "a MoiraiForecast, MoiraiMoEForecast or Moirai2Forecast, or the module of one")


class Moirai(Backbone):
    """1.x and MoE draw samples, which carry no gradient; the means of their distributions stand in."""

    two_sided = fixed_context = True

    def __init__(self, model: Any, configured: bool) -> None:
        """A model that is not ``configured`` has no lengths or covariates of its own."""
        self.model = self.module = model
        self.trunk = (model.module.encoder,)
        self.configured = configured
        self.stand_in = not isinstance(model, Moirai2Forecast)
        self.levels = () if self.stand_in else tuple(model.module.quantile_levels)
        settings = model.hparams
        self.counts = (settings.past_feat_dynamic_real_dim, settings.feat_dynamic_real_dim)
        self.covariates = Covariates() if configured and not any(self.counts) else None
        self.joint = settings.target_dim > 1
        self.channels = settings.target_dim if self.joint else None
        if configured:
            self.context_length = model.past_length
            self.prediction_length = settings.prediction_length

    def forecast(self, contexts: Contexts) -> Forecast:
        self._require_covariates(contexts)
        if self.stand_in and not contexts.altered:
            return in_parts(contexts, contexts.window, self._forecast_alike)
        return in_parts(contexts, contexts.channels, self._forecast_alike)

    def _require_covariates(self, contexts: Contexts) -> None:
        names = _real_covariates(contexts)
        if any(self.counts) and (len(names.past), len(names.future)) != self.counts:
            raise ValueError(
                f"This Moirai model takes {self.counts[0]} past covariates (past_feat_dynamic_real) and "
                f"{self.counts[1]} future ones (feat_dynamic_real), but got {names.past} and {names.future}."
            )

    def _forecast_alike(self, contexts: Contexts) -> Forecast:
        """Windows with equally many channels; a single one where samples are drawn."""
        model = twin(self.model)
        names = _real_covariates(contexts)
        length = contexts.values.shape[1]
        horizon = contexts.horizon
        channels = int(contexts.channels[0])
        if not self.stand_in and horizon > model.module.patch_size * model.module.num_predict_token:
            channels = 1  # Moirai 2 cannot unroll several channels
        if self.stand_in and not self.configured:  # "auto" would cost a pass for each size
            model.hparams.patch_size = patch_size(model.module, contexts.catalog.grid)
        selects_patch = model.hparams.get("patch_size") == "auto"
        model.hparams.update(
            prediction_length=horizon,
            context_length=length - horizon * selects_patch,
            target_dim=channels,
            feat_dynamic_real_dim=len(names.future),
            past_feat_dynamic_real_dim=len(names.past),
        )
        if contexts.altered and self.stand_in:
            model.hparams.num_samples = 1
            model.module.register_forward_hook(_draw_the_mean)

        values = converted(contexts.values, self.weight()).unflatten(0, (-1, channels))
        padding = ~has_begun(values).any(1)
        padding[:, -1] = False
        filler: Tensor | float = 0.0
        if not isinstance(model, MoiraiForecast) and contexts.channels[0] == 1 and values.isnan().any():
            filler = converted(last_columns(_mean_so_far(contexts.history()), length), values)[:, None]
        inputs = [*self._filled(values, filler), padding]
        real = [contexts.catalog.covariates.dynamic.index(name) for name in names.dynamic]
        covariates = converted(contexts[::channels].dynamic()[:, real], values)
        for part in (covariates[:, len(names.past) :], covariates[:, : len(names.past), :length]):
            inputs += self._filled(part) if part.numel() else [None, None]
        with seeded(int(contexts.seed[0]), self.device), true_gradients(values):
            output = model(*inputs)
        output = output.reshape(len(values), -1, horizon, channels).permute(0, 3, 2, 1).flatten(0, 1)
        if self.stand_in:
            return Forecast.of_samples(output, contexts.values)
        return Forecast(output[..., self.levels.index(0.5)], output)

    def _filled(self, values: Tensor, filler: Tensor | float = 0.0) -> list[Any]:
        """``(windows, time, channels)`` and its mask, with gaps and padding as the family's own."""
        seen = ~values.isnan()
        begun = has_begun(values)
        if self.stand_in:
            return [values.where(seen | ~begun, filler).nan_to_num().mT, seen.mT]
        return [fill_gaps(values).where(seen | ~begun, filler).mT, (seen | ~begun).mT]


def patch_size(module: Any, grid: Grid) -> int:
    """Of the sizes that the model was trained with at this frequency, the nearest to 32. MoE has only 16."""
    if isinstance(module, MoiraiMoEModule):
        wanted = 16
    else:
        unit = {"B": "B", "M": "M" if grid.size % 3 else "Q", "integer": "D"}.get(grid.unit)
        shorter = {"S": DAY // 1440, "T": DAY // 24, "H": DAY}
        unit = unit or next((name for name, limit in shorter.items() if grid.size < limit), "D")
        low, high = DefaultPatchSizeConstraints.DEFAULT_RANGES[unit]
        wanted = min(max(32, low), high)
    return int(min(module.patch_sizes, key=lambda size: abs(size - wanted)))


def _real_covariates(contexts: Contexts) -> Covariates:
    """The library's predictor ignores an entry's fields of labels."""
    names = contexts.catalog.covariates
    return names.among(tuple(name for name in names.dynamic if not is_label_field(name)))


def _mean_so_far(history: Tensor) -> Tensor:
    """What the GluonTS predictors of MoE and 2.0 put in the gaps of a univariate target. Others get 0."""
    begun = has_begun(history)
    return ((fill_gaps(history) * begun).cumsum(-1) / begun.cumsum(-1).clamp(min=1)).roll(1, -1)


def _draw_the_mean(module: Any, inputs: Any, distribution: Any) -> None:
    distribution.sample = lambda shape: distribution.mean.expand(*shape, *distribution.batch_shape).clone()
