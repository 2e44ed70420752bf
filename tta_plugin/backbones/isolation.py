"""Calling a user's model without changing it or the process, and with gradients that are true."""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def twin(module: torch.nn.Module) -> Any:
    """The module in evaluation mode, with the same weights but attributes of its own."""
    double = object.__new__(type(module))
    vars(double).update(
        vars(module)
        | {name: copy.copy(value) for name, value in vars(module).items() if _may_change(name, value)},
        training=False,
        _modules={name: part if part is None else twin(part) for name, part in module._modules.items()},
    )
    return double


def _may_change(name: str, value: Any) -> bool:
    """Its tables, but of the dozen for hooks only the one that backbones add to: copying them all is slow."""
    return isinstance(value, dict) and ("hooks" not in name or name == "_forward_hooks")


@contextmanager
def evaluating(module: torch.nn.Module | None) -> Iterator[None]:
    """Put a module in evaluation mode, then give each part its own mode back."""
    parts = [] if module is None else [module]
    for part in parts:  # module.modules() builds every part's name, which takes as long as a small base
        parts += [child for child in part._modules.values() if child is not None]
    modes = [part.training for part in parts]
    for part in parts:
        vars(part)["training"] = False
    try:
        yield
    finally:
        for part, training in zip(parts, modes, strict=True):
            vars(part)["training"] = training


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's, NumPy's and Python's global generators, and put them back afterwards."""
    on_gpu = [device] if device.type in ("cuda", "mps") else []
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    with torch.random.fork_rng(on_gpu, device_type=device.type if on_gpu else "cuda"):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index or 0].manual_seed(seed)
        elif device.type == "mps":
            torch.mps.manual_seed(seed)
        np.random.seed(seed % 2**32)
        random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)


def random_state(device: torch.device) -> tuple[Any, ...]:
    """A value that changes whenever a global generator is drawn from."""
    states = [torch.get_rng_state()]
    if device.type in ("cuda", "mps"):
        states.append(torch.get_device_module(device).get_rng_state(device))
    _, words, position, *_ = np.random.get_state()
    return [state.numpy().tobytes() for state in states], bytes(words), position, random.getstate()  # type: ignore[arg-type]


@contextmanager
def backward_through_rnns(module: torch.nn.Module | None) -> Iterator[None]:
    """Turn cuDNN off if the module has an RNN, as cuDNN refuses its backward pass in evaluation mode."""
    enabled = torch.backends.cudnn.enabled
    if module is not None and any(isinstance(part, torch.nn.RNNBase) for part in module.modules()):
        torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


@contextmanager
def true_gradients(values: Tensor) -> Iterator[None]:
    """Mend three habits of forecasting models, if a gradient for ``values`` is wanted.

    They edit statistics in place, which makes the backward pass raise; detach them, which makes it wrong;
    and take the root or logarithm of zero, which makes it NaN. The forward pass stays as it is.
    """
    if not (values.requires_grad and torch.is_grad_enabled()):
        yield
        return
    with torch.autograd.graph.saved_tensors_hooks(_copy_unless_weight, lambda saved: saved), _Attached():
        yield


def _copy_unless_weight(saved: Tensor) -> Tensor:
    is_weight = isinstance(saved if saved._base is None else saved._base, torch.nn.Parameter)
    return saved if is_weight else saved.detach().clone()


class _Attached(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if function in (Tensor.detach, torch.detach) and args[0].grad_fn is not None:
            return args[0].clone()
        if function in (Tensor.sqrt, torch.sqrt, Tensor.log, torch.log) and args[0].requires_grad:
            zero = args[0] == 0
            return function(args[0].masked_fill(zero, 1)).where(~zero, function(args[0].new_zeros(())))
        return function(*args, **(kwargs or {}))
