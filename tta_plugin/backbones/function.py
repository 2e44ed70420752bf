"""Any torch module or function as a base."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..arrays import converted
from .gaps import fill_gaps
from .isolation import backward_through_rnns, evaluating, seeded
from .protocol import Backbone, Contexts, Forecast, in_parts

FEW_WEIGHTS = 2**18


class FunctionBackbone(Backbone):
    """Wraps a map from ``(batch, context_length, channels)`` to ``(batch, horizon, channels)``.

    A sampling base returns ``(batch, samples, horizon, channels)`` instead. The function is given
    a copy of the context, with its gaps filled.
    """

    fixed_context = True

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self.function = function
        self.context_length = getattr(function, "context_length", None)
        self.prediction_length = getattr(function, "prediction_length", None)
        owner = getattr(function, "__self__", function)  # a bound method, such as model.forward
        self.module = owner if isinstance(owner, torch.nn.Module) else None
        self._draws_samples = False
        weights = sum(weight.numel() for weight in self.weights() if isinstance(weight, Tensor))
        self.is_trained = weights > 0
        self.batch_factor = 8 if 0 < weights < FEW_WEIGHTS else 2

    def forecast(self, contexts: Contexts) -> Forecast:
        label = contexts.window if self._draws_samples else contexts.channels
        return in_parts(contexts, label, self._forecast_alike)

    def own_horizon(self, context_length: int, channels: int) -> int:
        return self.prediction_length or self._call(self._probe(context_length, channels), 0).shape[-2]

    def has_gradient(self, context_length: int, channels: int) -> bool:
        with torch.inference_mode(False), torch.enable_grad(), backward_through_rnns(self.module):
            values = self._probe(context_length, channels).requires_grad_()
            try:
                (gradient,) = torch.autograd.grad(self._call(values.clone(), 0).square().sum(), values)
            except RuntimeError:  # no graph, a detour through NumPy, or an in-place edit
                return False
        return bool(gradient.isfinite().all() and gradient.any())

    def fingerprint(self, context_length: int, channels: int) -> list[Any]:
        """Without weights to go by, some of what it answers to a fixed context."""
        if self.weight().numel():
            return super().fingerprint(context_length, channels)
        with torch.no_grad():
            output = (
                self._call(self._probe(context_length, channels), 0).flatten().cpu().double().nan_to_num()
            )
        return [output.mean().item(), *output[:8].tolist()]

    def _probe(self, context_length: int, channels: int) -> Tensor:
        noise = torch.rand(1, context_length, channels, generator=torch.Generator().manual_seed(0))
        return (1 + noise).to(self.weight())

    def _forecast_alike(self, contexts: Contexts) -> Forecast:
        """Windows with equally many channels; a single one if the function draws samples."""
        values = converted(fill_gaps(contexts.values), self.weight()).clone()
        batch = values.unflatten(0, (-1, int(contexts.channels[0]))).mT.contiguous()
        output = self._call(batch, int(contexts.seed[0]) if self._draws_samples else 0)
        if output.shape[-2] < contexts.horizon:
            raise ValueError(
                f"prediction_length is {contexts.horizon}, but the base forecasts {output.shape[-2]} steps."
            )
        output = converted(output[..., : contexts.horizon, :], contexts.values)
        if output.ndim == 3:
            return Forecast(output.mT.flatten(0, 1))
        if not self._draws_samples:
            self._draws_samples = True
            return self.forecast(contexts)
        return Forecast.of_samples(output[0].permute(2, 1, 0), contexts.values)

    def _call(self, batch: Tensor, seed: int) -> Tensor:
        with evaluating(self.module), seeded(seed, batch.device):
            try:
                output = torch.as_tensor(self.function(batch))
            except Exception as error:
                error.add_note(
                    f"The base was given (batch, context_length, channels) = {tuple(batch.shape)}."
                )
                raise
        windows, _, channels = batch.shape
        if output.ndim not in (3, 4) or (output.shape[0], output.shape[-1]) != (windows, channels):
            raise ValueError(
                "The base must return (batch, prediction_length, channels), here with a batch of "
                f"{windows} and {channels} channels, but returned {tuple(output.shape)}."
            )
        return output
