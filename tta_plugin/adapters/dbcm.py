"""DBCM, the dual-branch calibration module, on the input and output of the base."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ..state import State
from .mixers import MIXERS, mix, mixer_weights, uniform
from .protocol import Adapter, Proposal, require_positive
from .training import Weights, descend, dominant_period, trainable, updates
from .windows import ERROR_LIMIT, Feedback, Task, Windows

COMPONENTS = ("shared", "low-rank", "mixer", "gate")
BIASES = ("channel", "time-channel", "time", "scalar", "none")
GATES: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu": lambda x: x.clamp(min=0),  # unlike torch.relu, it has a gradient at its start, zero
    "silu": torch.nn.functional.silu,
}


@dataclass(frozen=True, kw_only=True)
class DBCM(Adapter):
    """Forecasts ``C_out(base(C_in(context)))``, where each side maps ``Z`` as follows.

    ::

        M = Z + mix(Z)
        K = W_shared M + U_c V_c m_c + bias
        C(Z) = Z + tanh(gain_c) * K * (1 + gate(W_gate M + b_gate))

    Parameters
    ----------
    sides
        Where no gradient reaches the base's input, the output side is used whatever is asked.
    components
        Any of ``"shared"``, ``"low-rank"``, ``"mixer"`` and ``"gate"``.
    rank
        Of each series' own map ``U_c V_c``.
    mixer, gate, bias
        The forms of ``mix``, ``gate`` and ``bias`` above.
    learning_rate, weight_decay, initial_gain
        Adam's settings, and the start of ``gain_c``.
    batch_steps
        A fixed period between updates. By default it is the context's dominant period (PAAS).
    max_windows
        The most cutoffs that one update trains on, evenly spread over its batch. ``None`` is all.
    input_length
        The input side and PAAS read no more of the context than this.
    mixer_rank
        Groups up to this size are mixed densely; larger ones through this many averages.
    """

    sides: Literal["both", "output", "input"] = "both"
    components: tuple[str, ...] = COMPONENTS
    rank: int | Literal["full"] = 8
    mixer: Literal["linear", "mlp", "attention", "uniform"] = "linear"
    gate: Literal["sigmoid", "tanh", "relu", "silu"] = "sigmoid"
    bias: Literal["channel", "time-channel", "time", "scalar", "none"] = "channel"
    learning_rate: float = 1e-3
    weight_decay: float = 0.0
    initial_gain: float = 0.01
    batch_steps: int | None = None
    max_windows: int | None = 8
    input_length: int = 512
    mixer_rank: int = 32

    def __post_init__(self) -> None:
        _require_choice("sides", self.sides, ("both", "output", "input"))
        _require_choice("mixer", self.mixer, MIXERS)
        _require_choice("gate", self.gate, GATES)
        _require_choice("bias", self.bias, BIASES)
        for component in self.components:
            _require_choice("each of components", component, COMPONENTS)
        if not {"shared", "low-rank"} & set(self.components):
            raise ValueError("components must include 'shared' or 'low-rank'.")
        require_positive(self, "learning_rate", "batch_steps", "max_windows", "input_length", "mixer_rank")
        if self.rank != "full":
            require_positive(self, "rank")

    def start(self, task: Task) -> State:
        generator = torch.Generator().manual_seed(task.seed)
        shared, per_series = dict[str, Tensor](), dict[str, Tensor]()
        for side, length in self._lengths(task).items():
            common, own = self._initial_weights(length, generator)
            shared |= {f"{side}.{name}": weight for name, weight in common.items()}
            per_series |= {f"{side}.{name}": weight for name, weight in own.items()}
        return trainable(shared, per_series)

    def period(self, windows: Windows) -> int:
        return self.batch_steps or dominant_period(windows.context(self._input_length(windows.task)))

    def propose(self, state: State, windows: Windows) -> Proposal:
        return Proposal(self._forecast(state, state.arrays, windows.slot, windows))

    def learn(self, state: State, feedback: Feedback) -> None:
        def model(weights: Weights, slot: Tensor, windows: Windows) -> Tensor:
            return self._forecast(state, weights, slot, windows)

        batch_rows = feedback.task.rows_per_batch(self._input_length(feedback.task))
        for batch in updates(feedback, self.max_windows):
            descend(state, model, batch, batch_rows, self.learning_rate, self.weight_decay)

    def forget(self, state: State, peers: Tensor, channel: Tensor) -> None:
        for name in state.initial_rows:
            if name.endswith(".mix"):
                state[name][peers[:, None], channel[channel < self.mixer_rank]] = 0

    def describe(self, task: Task) -> str:
        if self.sides != "output" and not task.differentiable:
            return "DBCM (output side only: no gradient reaches the base's input)"
        return "DBCM (both sides)" if self.sides == "both" else f"DBCM ({self.sides} side)"

    def _input_length(self, task: Task) -> int:
        return min(task.context_length, self.input_length)

    def _lengths(self, task: Task) -> dict[str, int]:
        """The window length of each side in use."""
        if self.sides == "output" or not task.differentiable:
            return {"output": task.horizon}
        lengths = {"input": self._input_length(task), "output": task.horizon}
        return lengths if self.sides == "both" else {"input": lengths["input"]}

    def _initial_weights(
        self, length: int, generator: torch.Generator
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The shared and per-series weights of one side, which starts as the identity."""
        shared, own = {}, {"gain": torch.full((1,), self.initial_gain)}
        if "shared" in self.components:
            shared["map"] = torch.zeros(length, length)
        if "low-rank" in self.components:
            rank = length if self.rank == "full" else self.rank
            own |= {"up": torch.zeros(rank, length), "down": uniform(generator, rank, length)}
        if "gate" in self.components:
            shared |= {"gate": torch.zeros(length, length), "gate_bias": torch.zeros(length)}
        if "mixer" in self.components:
            shared_mixer, own_mixer = mixer_weights(self.mixer, length, self.mixer_rank, generator)
            shared, own = shared | shared_mixer, own | own_mixer
        if self.bias != "none":
            (own if "channel" in self.bias else shared)["bias"] = torch.zeros(
                length if "time" in self.bias else 1
            )
        return shared, own

    def _forecast(self, state: State, weights: Weights, slot: Tensor, windows: Windows) -> Tensor:
        def calibrate(side: str, values: Tensor) -> Tensor:
            own = {
                name.removeprefix(f"{side}."): weight.index_select(0, slot)
                if name in state.initial_rows
                else weight
                for name, weight in weights.items()
                if name.startswith(f"{side}.")
            }
            return values + self._change(own, values.nan_to_num().clamp(-ERROR_LIMIT, ERROR_LIMIT), windows)

        lengths, forecast = self._lengths(windows.task), windows.frozen
        if "input" in lengths:
            forecast = windows.base(calibrate("input", windows.context(lengths["input"])))
        return calibrate("output", forecast) if "output" in lengths else forecast

    def _change(self, weights: Weights, values: Tensor, windows: Windows) -> Tensor:
        """``C(Z) - Z`` for ``Z`` of shape ``(rows, time)``."""
        if "mixer" in self.components:
            values = values + mix(self.mixer, weights, values, windows, self.mixer_rank)
        change = weights.get("bias", values.new_zeros(()))
        if "shared" in self.components:
            change = change + values @ weights["map"].T
        if "low-rank" in self.components:
            factors = (weights["down"] * values[:, None]).sum(-1, keepdim=True)
            change = change + (factors * weights["up"]).sum(1)
        if "gate" in self.components:
            change = change * (1 + GATES[self.gate](values @ weights["gate"].T + weights["gate_bias"]))
        return weights["gain"].tanh() * change


def _require_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, not {value!r}.")
