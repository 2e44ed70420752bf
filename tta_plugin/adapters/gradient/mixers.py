"""DBCM's four ways to let the channels of a group see each other.

Channels are read through at most ``ports`` ports. In a group no larger than that, each channel has its
own and the mixers are the paper's. In a larger one a port carries the mean of several channels, so
the mixing is low-rank and its cost grows only linearly with the group.
"""

import torch
from torch import Tensor
from torch.nn import functional

from ...arrays import sum_by
from ...state import State
from ..weights import Weights, uniform
from ..windows import Windows

MIXERS = ("linear", "mlp", "attention", "uniform")
HIDDEN = 64


def mixer_weights(
    kind: str, length: int, ports: int, generator: torch.Generator
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The initial shared and per-series weights."""
    if kind == "linear":
        return {}, {"mix": torch.zeros(ports)}
    if kind == "mlp":
        shared = {"hidden": uniform(generator, HIDDEN, ports), "hidden_bias": torch.zeros(HIDDEN, 1)}
        return shared, {"readout": torch.zeros(HIDDEN)}
    if kind == "attention":
        return {name: uniform(generator, HIDDEN, length) for name in ("query", "key")}, {}
    return {}, {}


def forget_channels(state: State, peers: Tensor, channel: Tensor) -> None:
    """Clear what the linear mixers of ``peers`` take from these channels."""
    for name in state.initial_rows:
        if name.endswith(".mix"):
            state[name][peers[:, None], channel[channel < state[name].shape[1]]] = 0


def mix(kind: str, weights: Weights, values: Tensor, windows: Windows, ports: int) -> Tensor:
    """What each row of ``values``, ``(rows, time)``, takes from its group. Absent channels are masked."""
    group = windows.group
    (port, share, members) = windows.once(("ports", ports), lambda: _ports(windows, ports))
    groups, width = members.shape
    signal = sum_by(port, values * share, groups * width).view(groups, width, -1)

    if kind == "linear":
        shares = weights["mix"][:, :width]
    elif kind == "mlp":
        signal = functional.gelu(weights["hidden"][:, :width] @ signal + weights["hidden_bias"])
        shares = weights["readout"]
    elif kind == "attention":
        keys = (signal @ weights["key"].T)[group]
        scores = torch.einsum("rh,rph->rp", values @ weights["query"].T, keys) / HIDDEN**0.5
        shares = scores.masked_fill(members[group] == 0, -1e9).softmax(1)
    else:
        shares = (members / members.sum(1, keepdim=True).clamp(min=1))[group]
    # A weighted sum over the row's own ports that never forms (rows, ports, time).
    sources = group[:, None] * signal.shape[1] + torch.arange(signal.shape[1], device=group.device)
    return functional.embedding_bag(
        sources, signal.flatten(0, 1), per_sample_weights=shares.contiguous(), mode="sum"
    )


def _ports(windows: Windows, ports: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's port and ``(rows, 1)`` share in it, and the ``(groups, ports)`` members of each port."""
    groups = int(windows.group[-1]) + 1
    width = min(ports, int(windows.channel.max()) + 1)
    port = windows.group * width + windows.channel % ports
    present = windows.usable.float()
    members = sum_by(port, present, groups * width)
    return port, (present / members[port].clamp_(min=1))[:, None], members.view(groups, width)
