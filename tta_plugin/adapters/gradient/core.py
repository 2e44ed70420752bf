"""CoRe (Deng, Pechenizkiy and Deng 2026): channels interact through another adapter's corrections."""

import math
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from ...arrays import sum_by
from ...state import State
from ..batching import matured_batches, power_spectrum, thinned
from ..protocol import require_choice, require_positive
from ..training import Trained
from ..weights import Arrays, Weights, prefixed, xavier
from ..windows import Feedback, Task, Windows
from .cosa import CONTEXT_READ, COSA, MOST_STEPS, RATES, MaturedTraining
from .mixers import forget_channels, mix, mixer_weights

PORTS = 32


@dataclass(frozen=True, kw_only=True)
class CoRe(MaturedTraining):
    """Adds ``gate_c * refine([correction_c; anchor])`` to the forecast of ``inner``, and trains both as one.

    The anchor is the group's mean correction, and the gate reads the spectrum of the group's context.

    Parameters
    ----------
    inner
        ``COSA`` (an MLP with ``hidden=64``), ``TAFAS``, ``PETSA`` or ``DBCM``. Only its network is used.
    rank
        Of the bottleneck; in a smaller group, the number of its series.
    refiner
        The bottleneck, one dense layer, or a free mix of the group's corrections.
    anchor
        Whether the refiner is given the anchor.
    space
        ``"prediction"`` refines from the corrected forecasts instead of the corrections.
    gate
        What drives it: the group's spectrum, each channel's own, the trend of the loss, or nothing.
    """

    inner: Trained = field(default_factory=COSA)
    rank: int = 16
    refiner: Literal["bottleneck", "dense", "mix"] = "bottleneck"
    anchor: bool = True
    space: Literal["correction", "prediction"] = "correction"
    gate: Literal["spectral", "channel", "loss", "fixed"] = "spectral"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.inner, Trained) or isinstance(self.inner, CoRe):
            raise ValueError(f"inner must be an adapter object such as COSA() or DBCM(), not {self.inner!r}.")
        require_positive(self, "rank")
        require_choice("refiner", self.refiner, ("bottleneck", "dense", "mix"))
        require_choice("space", self.space, ("correction", "prediction"))
        require_choice("gate", self.gate, ("spectral", "channel", "loss", "fixed"))

    def initial_weights(self, task: Task, generator: torch.Generator) -> tuple[Arrays, Arrays]:
        shared, own = (prefixed("inner", part) for part in self.inner.initial_weights(task, generator))
        horizon = task.horizon
        inputs = task.horizon * (1 + self.anchor)
        if self.refiner == "mix":
            own |= prefixed("refiner", mixer_weights("linear", horizon, PORTS, generator)[1])
        else:
            width = self.rank if self.refiner == "bottleneck" else inputs
            shared |= {"up": xavier(generator, horizon, width, 0.01), "up_bias": torch.zeros(horizon)}
        if self.refiner == "bottleneck":
            shared |= {
                "down": xavier(generator, self.rank, inputs, 0.01),
                "down_bias": torch.zeros(self.rank),
            }
        if self.gate != "fixed":
            own |= {"gate": torch.zeros(4), "gate_bias": torch.full((1,), -1.0)}
        return shared | {
            "kept.losses": torch.full((3,), torch.nan),
            "kept.bands": torch.full((2,), torch.nan),
        }, own

    def forecast(self, weights: Weights, windows: Windows) -> Tensor:
        inner = self.inner.forecast(weights.within("inner"), windows)
        signal = inner - windows.frozen if self.space == "correction" else inner
        return inner + self._gate(weights, windows) * self._refine(weights, signal, windows)

    def learn(self, state: State, feedback: Feedback) -> None:
        for batch in thinned(feedback, matured_batches(feedback), getattr(self.inner, "max_windows", None)):
            if isinstance(self.inner, COSA):
                self.inner.observe(state, batch)
            spectrum = self._spectrum(batch)[batch.usable].mean(0)
            usual = state["kept.bands"].where(~state["kept.bands"].isnan(), spectrum[1:3])
            volatility = (spectrum[0] / 2 + (spectrum[1:3] - usual).abs().sum() / 4).clamp(0, 1)
            state["kept.bands"] = usual.lerp(spectrum[1:3], 0.05)
            for _ in range(min(self.steps, MOST_STEPS)):
                self.step(state, batch, float((self.learning_rate * (1 + volatility / 2)).clamp(*RATES)))

    def rows_per_pass(self, task: Task) -> int:
        return self.inner.rows_per_pass(task)

    def input_cost(self, task: Task) -> int:
        return self.inner.input_cost(task)

    def forget(self, state: State, peers: Tensor, channel: Tensor) -> None:
        forget_channels(state, peers, channel)

    def describe(self, task: Task) -> str:
        return f"CoRe over {self.inner.describe(task)}"

    def _refine(self, weights: Weights, signal: Tensor, windows: Windows) -> Tensor:
        if self.refiner == "mix":
            return mix("linear", weights.within("refiner"), signal, windows, PORTS)
        if self.anchor:
            signal = torch.cat([signal, _group_mean(signal, windows)], 1)
        if self.refiner == "bottleneck":
            members = torch.bincount(windows.group)[windows.group, None]
            active = torch.arange(self.rank, device=members.device) < members
            signal = (weights.linear("down", signal) + weights["down_bias"]).tanh() * active
        return weights.linear("up", signal) + weights["up_bias"]

    def _gate(self, weights: Weights, windows: Windows) -> Tensor | float:
        if self.gate == "fixed":
            return math.tanh(-1)
        if self.gate == "loss":
            losses = weights.kept("losses")
            drive = (losses[0] / losses[-1] - 1).nan_to_num().tanh()
        else:
            drive = self._spectrum(windows)
        return ((weights["gate"] * drive).sum(1, keepdim=True) + weights["gate_bias"]).tanh()

    def _spectrum(self, windows: Windows) -> Tensor:
        """``(rows, 4)``: the entropy of the context's power, and its shares in three bands."""
        power = power_spectrum(windows.context(min(windows.task.context_length, CONTEXT_READ)))
        power = (power if self.gate == "channel" else _group_mean(power, windows)) + 1e-8
        shares = power / power.sum(1, keepdim=True)
        bins = power.shape[1]
        bands = [band.sum(1) for band in shares.tensor_split([bins // 3, 2 * bins // 3], 1)]
        return torch.stack([torch.special.entr(shares).sum(1) / math.log(max(bins, 2)), *bands], 1)


def _group_mean(values: Tensor, windows: Windows) -> Tensor:
    """``(rows, n)``: the mean over the usable rows of each row's group."""
    group = windows.group
    present = windows.usable[:, None].float()
    total, count = (sum_by(group, part, len(group)) for part in (values * present, present))
    return (total / count.clamp(min=1))[group]
