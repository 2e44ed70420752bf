"""Running a base's inner layers in bfloat16. Its scaling, and its first and last layers, keep their type."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from threading import get_ident
from typing import Any

import torch


def bfloat16_is_faster(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 matrices natively. Emulated, they are slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    features = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(features.get(name) for name in ("amx_bf16", "avx512_bf16"))


@contextmanager
def in_bfloat16(layers: Sequence[torch.nn.Module], device: torch.device) -> Iterator[None]:
    """Turn autocast on while each of these runs. Their residual sums, and so their outputs, stay float32."""
    caller = get_ident()  # another thread may be using the same model
    with ExitStack() as hooks, ExitStack() as autocast:

        def enter(*_: Any) -> None:
            if get_ident() == caller:
                autocast.enter_context(torch.autocast(device.type, torch.bfloat16))

        def leave(*_: Any) -> None:
            if get_ident() == caller:
                autocast.close()

        for layer in layers if bfloat16_is_faster(device) else ():
            hooks.enter_context(layer.register_forward_pre_hook(enter))
            hooks.enter_context(layer.register_forward_hook(leave))
        yield
