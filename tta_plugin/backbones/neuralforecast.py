"""NeuralForecast's models, through the private steps of their own ``predict``; hence the version bound."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from neuralforecast import NeuralForecast
from neuralforecast.common._base_auto import BaseAuto
from neuralforecast.common._base_model import BaseModel
from neuralforecast.losses.pytorch import HuberIQLoss, IQLoss
from neuralforecast.models import HINT
from torch import Tensor

from ..arrays import converted, interpolate
from ..data.covariates import MASK, Covariates
from . import unsupported
from .gaps import fill_gaps, has_begun, last_columns
from .hint import Hint
from .isolation import seeded, true_gradients, twin
from .neuralforecast_data import Preparation, conformal_offsets, conformal_scores
from .protocol import Backbone, Contexts, Forecast, in_parts

MIXERS = ("TimesNet", "StemGNN", "TimeLLM")
"""Their output for one window depends on the others in its batch. A user's own class may too."""


def load(name: str, config: dict[str, Any]) -> Any:
    with seeded(0, torch.device("cpu")):  # a model's constructor seeds every generator
        return NeuralForecast.load(name)


def models(base: Any) -> dict[str, Any]:
    """Named as the library names its forecast columns."""
    held = base.models if isinstance(base, NeuralForecast) else [base]
    names = [repr(model) for model in held]
    return {f"{name}{names[:at].count(name) or ''}": held[at] for at, name in enumerate(names)}


def wrap(base: Any, name: str) -> Backbone:
    owner = base if isinstance(base, NeuralForecast) else None
    model = models(base)[name]
    if isinstance(model, BaseAuto) and isinstance(getattr(model, "model", None), HINT):
        model = model.model
    if not isinstance(model, HINT):
        return _wrap(model, base, owner, name)
    inner = _wrap(model.model, base, owner, name)
    return inner if model.SP is None else Hint(model, inner)


def _wrap(model: Any, base: Any, owner: Any, name: str) -> Backbone:
    if not isinstance(model, BaseModel | BaseAuto):
        raise unsupported(model, "a fitted NeuralForecast or one of its models")
    network = getattr(model, "model", None) if isinstance(model, BaseAuto) else model
    if network is None or not (_is_trained(network) if owner is None else owner._fitted):
        raise ValueError(
            f"This {type(base).__name__} is not fitted. NeuralForecast.fit trains copies of the models that "
            "it was given, so pass the NeuralForecast object after fit, or one of its .models."
        )
    return NeuralForecastModel(network, Preparation(owner), conformal_scores(owner, name))


def _is_trained(model: Any) -> bool:
    if hasattr(model, "metrics"):
        return True
    with seeded(0, torch.device("cpu")):  # a loaded model has no mark, but a new one's weights are seeded
        initial = dict(type(model)(**model.hparams).named_parameters())
    return not all(torch.equal(weight.cpu(), initial[name]) for name, weight in model.named_parameters())


class NeuralForecastModel(Backbone):
    fixed_context = fixed_horizon = is_trained = True
    mask_column = "available_mask"

    def __init__(self, model: Any, preparation: Preparation, scores: Tensor | None) -> None:
        """``scores`` are those of its conformal intervals, if it was fitted with any."""
        self.model = self.module = model
        self.preparation = preparation
        self.columns = preparation.columns
        self.trained_until = preparation.last_time
        self.reads_history = bool(preparation.scalers)
        self.context_length = self.length = (
            model.inference_input_size if model.RECURRENT else model.input_size
        )
        self.prediction_length = model.horizon_backup
        self.names = self.covariates = Covariates(
            tuple(name for name in model.hist_exog_list if name not in model.futr_exog_list),
            tuple(model.futr_exog_list),
            tuple(model.stat_exog_list),
        )
        # TimeLLM writes statistics of its input into a text prompt, where no gradient follows.
        self.two_sided = not model.exclude_insample_y and type(model).__name__ != "TimeLLM"
        self.mixes = type(model).__name__ in MIXERS or not type(model).__module__.startswith(
            "neuralforecast."
        )
        if model.inference_windows_batch_size == -1:  # the library's default for its light models
            self.batch_factor = 16
        loss = model.loss
        if getattr(loss, "distribution", None) == "ISQF":  # its mean is drawn, for the whole batch at once
            self.two_sided = False
            self.mixes = True
        self.joint = model.MULTIVARIATE or self.mixes
        self.channels = model.n_series if model.MULTIVARIATE else None
        is_point = loss.outputsize_multiplier == 1 and not hasattr(loss, "update_quantile")
        self.scores = scores if is_point else None
        self.has_quantiles = not loss.is_distribution_output and loss.outputsize_multiplier > 1
        if self.has_quantiles:
            levels = [round(level, 6) for level in loss.quantiles.tolist()]
            self.levels = tuple(sorted(set(levels)))
            self.outputs = [levels.index(level) for level in self.levels]

    def forecast(self, contexts: Contexts) -> Forecast:
        model = self.model
        if not self.joint:
            return self._forecast_together(contexts)
        order = self.preparation.order(contexts)
        contexts = contexts[order]
        size = self.channels or model.valid_batch_size
        # The library's own batches, but never across cutoffs.
        place = torch.arange(len(order), device=order.device) - contexts.first_of_window
        label = (contexts.window * len(order) + place // size) * self.mixes
        back = order.argsort().cpu()  # among several bases, the model may be on another device
        return in_parts(contexts, label, self._forecast_together).map(lambda rows: rows[back])

    def weights(self) -> list[Tensor]:
        """Without the loss's, which the library's ``predict`` changes when it is asked for other levels."""
        return [weight for name, weight in self.model.state_dict().items() if "loss." not in name]

    def _forecast_together(self, contexts: Contexts) -> Forecast:
        model = twin(self.model)
        horizon = contexts.horizon
        model.input_size = self.length
        model.predict_horizon = model.h
        model.explain = False
        windows, restore = self._windows(contexts)
        loss = model.loss
        quantiles = None
        parameters = list[tuple[Tensor, ...]]()
        if loss.is_distribution_output:
            _defer_sampling(loss, parameters)
        with seeded(model.random_seed, self.device), true_gradients(contexts.values):
            torch.empty(
                (), dtype=torch.long
            ).random_()  # as the library's data loader does; Informer draws next
            past, mask, _, _, *exogenous = model._parse_windows(
                {"y_idx": 0}, model._normalization(windows, 0)
            )
            inputs = dict(zip(("hist_exog", "futr_exog", "stat_exog"), exogenous, strict=True))
            step = (
                model._predict_step_recurrent_batch if model.RECURRENT else model._predict_step_direct_batch
            )

            def run(level: float = 0.5) -> Tensor:
                """``(rows, horizon, outputs)``"""
                if isinstance(loss, IQLoss | HuberIQLoss):
                    loss.update_quantile([level])
                output = step(insample_y=past, insample_mask=mask, y_idx=0, **inputs)
                return _by_row(output.reshape(len(past), model.h, model.n_series, -1))[:, :horizon]

            output = run()
            mean = output[..., 0]
            if self.has_quantiles:
                quantiles = output[..., self.outputs]
                mean = _median(quantiles, self.levels)
            elif isinstance(loss, IQLoss | HuberIQLoss) and not contexts.altered:
                quantiles = torch.cat([run(level) for level in contexts.levels], -1).sort(-1).values
            elif self.scores is not None and not contexts.altered:
                # Like the library, this adds errors in the data's units to forecasts in the scaler's.
                offsets = conformal_offsets(self.scores, self.preparation, contexts)
                quantiles = mean[..., None] + converted(offsets, mean)
        if parameters and not contexts.altered:
            quantiles = self._sampled_quantiles(loss, parameters, contexts)[:, :horizon]
        return Forecast(mean, quantiles).map(restore)

    def _windows(self, contexts: Contexts) -> tuple[dict[str, Any], Any]:
        """The library's batch, and the map from its units back to the data's."""
        model = self.model
        names = self.names
        values = last_columns(contexts.values, self.length)
        dynamic = torch.nn.functional.pad(
            contexts.dynamic(self.length), (0, model.h - contexts.horizon), value=torch.nan
        )
        # As in the library, a masked row keeps its value, and only the mask says that it is not real.
        masked = torch.zeros_like(values, dtype=torch.bool)
        given = contexts.catalog.covariates.dynamic
        if MASK in given:
            fillers = dynamic[:, given.index(MASK), : self.length]
            masked = values.isnan() & ~fillers.isnan()
            values = values.where(~masked, fillers)
            dynamic = dynamic[:, [given.index(name) for name in names.dynamic]]
        begun = has_begun(values)
        begun |= ~begun[:, -1:]
        target, covariates, restore = self.preparation.temporal(
            contexts, fill_gaps(values), fill_gaps(dynamic), names
        )
        covariates[:, : len(names.past), self.length :] = 0
        future = (0, model.h)
        columns = torch.cat([torch.nn.functional.pad(target, future)[:, None], covariates], 1)
        held, available = (
            torch.nn.functional.pad(part, future, value=True)[:, None] for part in (begun, begun & ~masked)
        )
        temporal = converted(torch.cat([columns * held, available], 1), self.weight())
        static = converted(self.preparation.static(contexts, names.static), temporal)
        if model.MULTIVARIATE:  # one table for all windows
            static = static[: model.n_series]
        return {
            "temporal": temporal.unflatten(0, (-1, model.n_series)).permute(0, 3, 2, 1),
            "temporal_cols": pd.Index(["<target>", *names.dynamic, "available_mask"]),
            "static": static,
            "static_cols": pd.Index(names.static),
        }, restore

    def _sampled_quantiles(self, loss: Any, steps: list[tuple[Tensor, ...]], contexts: Contexts) -> Tensor:
        """Each window's quantiles, from draws with its own seed."""
        parameters = [
            torch.cat(parts, 1) if np.ndim(parts[0]) else parts[0] for parts in zip(*steps, strict=True)
        ]
        loss.update_quantile(list(contexts.levels))
        windows = []
        for index, seed in enumerate(contexts.seed[:: self.model.n_series].tolist()):
            own = tuple(part[index : index + 1] if np.ndim(part) else part for part in parameters)
            with seeded(seed, self.device):
                windows.append(type(loss).sample(loss, own)[2])
        return _by_row(torch.cat(windows))


def _defer_sampling(loss: Any, parameters: list[tuple[Tensor, ...]]) -> None:
    """Make a distribution loss answer with its exact mean, which has a gradient, and note its parameters."""

    def sample(distr_args: tuple[Tensor, ...], num_samples: int | None = None) -> tuple[Any, Tensor, Tensor]:
        parameters.append(distr_args)
        distribution = loss.get_distribution(distr_args, **getattr(loss, "distribution_kwargs", {}))
        loss.distr_mean = distribution.mean  # a recurrent model reads it as its next input
        mean = loss.distr_mean[..., None]
        return None, mean, mean

    loss.sample = sample
    loss.return_params = False
    loss.output_names = ["", "-median"]


def _by_row(output: Tensor) -> Tensor:
    """``(windows, horizon, series, outputs)`` to ``(rows, horizon, outputs)``."""
    return output.transpose(1, 2).flatten(0, 1)


def _median(quantiles: Tensor, levels: tuple[float, ...]) -> Tensor:
    return interpolate(quantiles.new_tensor([0.5]), quantiles.new_tensor(levels), quantiles)[..., 0]
