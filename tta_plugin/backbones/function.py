"""Any torch module or function as a base."""

from collections.abc import Callable
from contextlib import nullcontext
from itertools import chain

import torch
from torch import Tensor

from .protocol import Contexts, Forecast, evaluating, fill_gaps


class FunctionBackbone:
    """Wraps a map from ``(batch, context_length, channels)`` to ``(batch, horizon, channels)``.

    A sampling base returns ``(batch, samples, horizon, channels)`` instead. The function is given
    a copy of the context, with its gaps filled.
    """

    levels: tuple[float, ...] = ()
    fixed_context = True

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self.function = function
        self.context_length: int | None = getattr(function, "context_length", None)
        self.prediction_length: int | None = getattr(function, "prediction_length", None)
        owner = getattr(function, "__self__", function)  # a bound method, such as model.forward
        self._module = owner if isinstance(owner, torch.nn.Module) else None
        self._draws_samples = False

    @property
    def device(self) -> torch.device:
        return self._weight().device

    def forecast(self, contexts: Contexts) -> Forecast:
        values = fill_gaps(contexts.values).to(self._weight(), copy=True)
        _, sizes = contexts.window.unique_consecutive(return_counts=True)
        channels = sizes.repeat_interleave(sizes)
        outputs = []
        for count in sizes.unique().tolist():
            rows = channels == count
            batch = values[rows.to(values.device)].unflatten(0, (-1, count)).transpose(1, 2).contiguous()
            paths = self._paths(batch, contexts.seed[rows][::count], contexts.horizon)
            outputs.append(paths.permute(0, 3, 2, 1).flatten(0, 1))
        input_order = channels.argsort(stable=True).argsort()
        paths = torch.cat(outputs).to(contexts.values)[input_order]
        if not self._draws_samples:
            return Forecast(paths[..., 0])
        # The median, because one wild sample would carry the mean away.
        return Forecast(paths.quantile(0.5, dim=-1), samples=paths)

    def measure_horizon(self, context_length: int, channels: int) -> int:
        """How many steps the function forecasts, found by calling it once."""
        with torch.no_grad():
            return self._call(self._weight().new_ones(1, context_length, channels), 0, None).shape[-2]

    def _paths(self, batch: Tensor, seeds: Tensor, horizon: int) -> Tensor:
        """``(batch, samples, horizon, channels)``. Samples are drawn window by window, each seeded."""
        if not self._draws_samples:
            output = self._call(batch, 0, horizon)
            if output.ndim == 3:
                return output[:, None]
            self._draws_samples = True
        windows = zip(batch.split(1), seeds.tolist(), strict=True)
        return torch.cat([self._call(window.clone(), seed, horizon) for window, seed in windows])

    def _call(self, batch: Tensor, seed: int, horizon: int | None) -> Tensor:
        on_gpu = [batch.device] if batch.is_cuda else []
        mode = nullcontext() if self._module is None else evaluating(self._module)
        with mode, torch.random.fork_rng(on_gpu):
            torch.default_generator.manual_seed(seed)
            for device in on_gpu:
                torch.cuda.default_generators[device.index].manual_seed(seed)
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
                "The base must return (batch, prediction_length, channels) = "
                f"{(windows, horizon, channels)}, but returned {tuple(output.shape)}."
            )
        if horizon is not None and output.shape[-2] < horizon:
            raise ValueError(
                f"prediction_length is {horizon}, but the base forecasts {output.shape[-2]} steps."
            )
        return output[..., :horizon, :]

    def _weight(self) -> Tensor:
        """A tensor with the dtype and device that the function expects."""
        weights = () if self._module is None else chain(self._module.parameters(), self._module.buffers())
        return next((weight for weight in weights if weight.is_floating_point()), torch.empty(0))
