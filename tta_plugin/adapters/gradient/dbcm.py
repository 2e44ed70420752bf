"""DBCM, the dual-branch calibration module."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ...state import State
from ..batching import matured_batches
from ..calibrator import Calibrator
from ..protocol import require_choice, require_positive
from ..weights import Arrays, Weights, uniform
from ..windows import Feedback, Windows
from .mixers import MIXERS, forget_channels, mix, mixer_weights

COMPONENTS = ("shared", "low-rank", "mixer", "gate")
BIASES = ("channel", "time-channel", "time", "scalar", "none")
GATES: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu": lambda x: x * (x >= 0),  # unlike torch.relu, it has a gradient at its start, zero
    "silu": torch.nn.functional.silu,
}


@dataclass(frozen=True, kw_only=True)
class DBCM(Calibrator):
    """A ``Calibrator`` whose sides map ``Z`` as follows.

    ::

        M = Z + mix(Z)
        K = W_shared M + U_c V_c m_c + bias
        C(Z) = Z + tanh(gain_c) * K * (1 + gate(W_gate M + b_gate))

    Parameters
    ----------
    components
        Any of ``"shared"``, ``"low-rank"``, ``"mixer"`` and ``"gate"``.
    rank
        Of each series' own map ``U_c V_c``.
    mixer, gate, bias
        The forms of ``mix``, ``gate`` and ``bias`` above.
    mixer_rank
        Groups up to this size are mixed densely; larger ones through this many averages.
    """

    components: tuple[str, ...] = COMPONENTS
    rank: int | Literal["full"] = 8
    mixer: Literal["linear", "mlp", "attention", "uniform"] = "linear"
    gate: Literal["sigmoid", "tanh", "relu", "silu"] = "sigmoid"
    bias: Literal["channel", "time-channel", "time", "scalar", "none"] = "channel"
    mixer_rank: int = 32
    base_stride: int | None = 12

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("mixer", self.mixer, MIXERS)
        require_choice("gate", self.gate, GATES)
        require_choice("bias", self.bias, BIASES)
        for component in self.components:
            require_choice("each of components", component, COMPONENTS)
        if not {"shared", "low-rank"} & set(self.components):
            raise ValueError("components must include 'shared' or 'low-rank'.")
        require_positive(self, "mixer_rank", *(() if self.rank == "full" else ("rank",)))

    def updates(self, feedback: Feedback) -> list[Tensor]:
        """All that is revealed of the closing batch, then every batch that has matured."""
        return [feedback.latest, *matured_batches(feedback)]

    def forget(self, state: State, peers: Tensor, channel: Tensor) -> None:
        forget_channels(state, peers, channel)

    def side_weights(self, length: int, generator: torch.Generator) -> tuple[Arrays, Arrays]:
        shared = Arrays()
        own = Arrays()
        if "shared" in self.components:
            shared["map"] = torch.zeros(length, length)
        if "low-rank" in self.components:
            rank = length if self.rank == "full" else self.rank
            own |= {"up": torch.zeros(length, rank), "down": uniform(generator, rank, length)}
        if "gate" in self.components:
            shared |= {"gate": torch.zeros(length, length), "gate_bias": torch.zeros(length)}
        if "mixer" in self.components:
            shared_mixer, own_mixer = mixer_weights(self.mixer, length, self.mixer_rank, generator)
            shared = shared | shared_mixer
            own = own | own_mixer
        if self.bias != "none":
            owner = own if "channel" in self.bias else shared
            owner["bias"] = torch.zeros(length if "time" in self.bias else 1)
        return shared, own

    def change(self, weights: Weights, values: Tensor, windows: Windows) -> Tensor:
        if "mixer" in self.components:
            values = values + mix(self.mixer, weights, values, windows, self.mixer_rank)
        change = weights["bias"] if "bias" in weights else values.new_zeros(())
        if "shared" in self.components:
            change = change + weights.linear("map", values)
        if "low-rank" in self.components:
            change = change + weights.linear("up", weights.linear("down", values))
        if "gate" in self.components:
            change = change * (1 + GATES[self.gate](weights.linear("gate", values) + weights["gate_bias"]))
        return weights["gain"].tanh() * change
