"""A small quantile network, pooled over all series, that learns from their history and what drove it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...arrays import DECILES, NEVER, interpolate, known_mean
from ...state import State
from ..protocol import Adapter, Proposal, require_positive
from ..weights import Arrays, uniform
from ..windows import Task, Windows
from .drivers import driver_count, driver_features
from .features import BY_LEAD, COMMON, Features, seasonal_features

HIDDEN = (96, 64)
EMBEDDING = 4
ROWS_PER_STEP = 256
REUSE = 4
"""How often one training sees each example that it has drawn."""
LEADS_PER_WINDOW = 8
WINDOWS_PER_BATCH = 256
FEWEST_STEPS = 30
SCARCE = 3000
SCARCE_DECAY = 3.0
SCARCE_NOISE = 0.15
"""With so few steps of history in all, this decay and noise on the inputs are added; with more, less."""
SMOOTHING = 0.03
"""The pinball loss is rounded off over this width. At a sharp corner, rounding errors would grow."""


class Problem(NamedTuple):
    inputs: Tensor
    """``(rows, leads, features)``"""
    level: Tensor
    unit: Tensor
    """``(rows, 1)``: the network's outputs are ``(value - level) / unit``."""


@dataclass(frozen=True, kw_only=True)
class Network(Adapter):
    """Forecasts the mean and the deciles from seasonal profiles, the calendar, holidays and covariates.

    It learns from history alone, so it needs no pass through the base.

    Parameters
    ----------
    steps
        Training steps when all history is new. Later it takes a share that follows how much is.
    learning_rate, weight_decay
        AdamW's. Each training lowers the rate to zero.
    """

    learns_from_errors = False
    reads_group = False
    reads_covariates = True

    steps: int = 700
    learning_rate: float = 0.008
    weight_decay: float = 0.1

    def __post_init__(self) -> None:
        require_positive(self, "steps", "learning_rate")

    def start(self, task: Task) -> State:
        generator = torch.Generator().manual_seed(task.seed)
        inputs = BY_LEAD + COMMON + 4 + driver_count(task) + EMBEDDING
        outputs = 1 + len(DECILES)
        weights = {
            "first": uniform(generator, HIDDEN[0], inputs),
            "first_bias": uniform(generator, HIDDEN[0], bound=0.1),
            "second": uniform(generator, HIDDEN[1], HIDDEN[0]),
            "second_bias": torch.zeros(HIDDEN[1]),
            "last": uniform(generator, outputs, HIDDEN[1], bound=0.01),
            "last_bias": torch.zeros(outputs),
            "skip": torch.zeros(outputs, inputs),
        }
        return State(weights, {"embedding": torch.zeros(EMBEDDING), "studied": torch.tensor(NEVER)})

    def period(self, windows: Windows) -> int:
        return max(2, windows.task.horizon if windows.task.season < 24 else 2 * windows.task.horizon)

    def propose(self, state: State, windows: Windows) -> Proposal:
        if not state["skip"].any():
            return Proposal(windows.frozen)
        features = Features(*windows.precomputed(seasonal_features))
        problem = _problem(windows, features, torch.arange(windows.task.horizon, device=windows.slot.device))
        embedding = state["embedding"][windows.slot, None].expand(-1, windows.task.horizon, -1)
        found = _forecast(state.arrays, torch.cat([problem.inputs, embedding], 2))
        found = problem.level[..., None] + problem.unit[..., None] * found
        wanted, deciles = (
            torch.special.ndtri(found.new_tensor(each)) for each in (windows.task.levels, DECILES)
        )
        return Proposal(found[..., 0], interpolate(wanted, deciles, found[..., 1:]))

    def study(self, state: State, series: Windows) -> None:
        held = (series.length - (2 * series.season).minimum(series.length // 3).clamp(min=4)) * series.usable
        series = series[held > 0]
        held = held[held > 0]
        new = held.minimum(series.cutoff - state["studied"][series.slot]).clamp(min=0)
        if not new.any():
            return
        state["studied"][series.slot] = series.cutoff
        others = int((state["studied"] > NEVER).sum()) / len(series)  # newcomers alone get only their share
        share = min(1.0, 3 * int(new.sum()) / int(held.sum()) / others)
        rows = int(held.sum()) * min(LEADS_PER_WINDOW, series.task.horizon)
        steps = max(1, min(max(FEWEST_STEPS, round(share * self.steps)), rows // ROWS_PER_STEP))
        generator = torch.Generator().manual_seed((series.task.seed + int(series.cutoff.max())) % 2**62)
        examples = _examples(series, held, min(rows, max(steps * ROWS_PER_STEP // REUSE, 4096)), generator)
        if len(examples[0]):
            rate = self.learning_rate * max(share, 0.03) ** 0.5
            self._train(state, *examples, steps, rate, min(1, SCARCE / int(held.sum())), generator)

    def _train(
        self,
        state: State,
        inputs: Tensor,
        target: Tensor,
        slot: Tensor,
        steps: int,
        rate: float,
        scarcity: float,
        generator: torch.Generator,
    ) -> None:
        slots, index = slot.unique(return_inverse=True)
        weights = {name: array for name, array in state.arrays.items() if name not in state.initial_rows}
        weights["embedding"] = state["embedding"][slots]
        weights = {
            name: array.detach().requires_grad_() for name, array in weights.items()
        }  # shares the memory
        optimiser = torch.optim.AdamW(
            weights.values(), weight_decay=self.weight_decay + SCARCE_DECAY * scarcity, eps=1e-5, fused=True
        )
        draws = torch.randint(len(target), (steps, ROWS_PER_STEP), generator=generator).to(target.device)
        noise = SCARCE_NOISE * scarcity * torch.randn(ROWS_PER_STEP, inputs.shape[1], generator=generator)
        noise = noise.to(inputs.device)
        levels = target.new_tensor(DECILES)
        for step, rows in enumerate(draws):
            optimiser.param_groups[0]["lr"] = rate * min((step + 1) / 10, 1 - step / steps)
            optimiser.zero_grad()
            with torch.enable_grad():
                found = _forecast(
                    weights, torch.cat([inputs[rows] + noise, weights["embedding"][index[rows]]], 1)
                )
                miss = target[rows, None] - found
                pinball = levels * miss[:, 1:] + functional.softplus(-miss[:, 1:], beta=1 / SMOOTHING)
                of_mean = (miss[:, 0].square() + 9).sqrt()  # squared error that turns linear for wild values
                (pinball.mean() + 0.3 * of_mean.mean()).backward()
            optimiser.step()
        state["embedding"][slots] = weights["embedding"].detach()


def _forecast(weights: Arrays, inputs: Tensor) -> Tensor:
    """``(..., 1 + deciles)``: the mean, and the deciles as the median and positive gaps from it."""
    hidden = functional.gelu(functional.linear(inputs, weights["first"], weights["first_bias"]))
    hidden = functional.gelu(functional.linear(hidden, weights["second"], weights["second_bias"]))
    outputs = functional.linear(hidden, weights["last"], weights["last_bias"]) + inputs @ weights["skip"].T
    skew, median, gaps = outputs.split([1, 1, 8], -1)
    below, above = (0.3 * functional.softplus(gaps)).unflatten(-1, (2, 4)).cumsum(-1).unbind(-2)
    return median + torch.cat([0.3 * skew, -below.flip(-1), torch.zeros_like(median), above], -1)


def _problem(windows: Windows, features: Features, leads: Tensor) -> Problem:
    season = windows.task.season
    recent = windows.past(season if season >= 12 else max(4 * season, 12))
    deviation = known_mean((recent - features.level).abs(), 1).nan_to_num(1.0)
    unit = deviation + 0.5 * features.volatility + 0.03
    height = ((features.level - windows.zero[:, None]) / unit).asinh() / 2
    common = [features.common[:, :-2] / unit, features.level, unit.log(), height, features.volatility / unit]
    lead = torch.stack([leads / windows.task.horizon, 1 / (1 + leads)], 1)
    parts = [
        features.by_lead / unit[..., None],
        torch.cat(common, 1)[:, None].expand(-1, len(leads), -1),
        lead.expand(len(windows), -1, -1),
        driver_features(windows, leads),
    ]
    return Problem(torch.cat(parts, 2).nan_to_num_().clamp_(-8, 8), features.level, unit)


def _examples(
    series: Windows, held: Tensor, rows: int, generator: torch.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """Inputs, targets and slots of about this many past leads, among which recent ones are favoured."""
    horizon = series.task.horizon
    count = -(-rows // min(LEADS_PER_WINDOW, horizon))
    draws = torch.rand(2, count, generator=generator, dtype=torch.float64).to(held.device)
    owners = torch.searchsorted(held.cumsum(0), (draws[0] * held.sum()).long(), right=True)
    backs = 1 + (draws[1] ** 1.5 * held[owners]).long()
    parts = []
    for owner, back in zip(owners.split(WINDOWS_PER_BATCH), backs.split(WINDOWS_PER_BATCH), strict=True):
        leads = torch.randperm(horizon, generator=generator)[:LEADS_PER_WINDOW].sort().values.to(held.device)
        windows = series[owner].earlier(back)
        problem = _problem(windows, seasonal_features(windows, leads), leads)
        # The leads that have passed: the last column of ``past`` lies ``ahead`` steps after the cutoff.
        ahead = back.clamp(max=horizon)[:, None]
        column = (horizon - ahead + leads).clamp(max=horizon - 1)
        actual = series[owner].earlier(back - ahead[:, 0]).past(horizon).gather(1, column)
        known = (leads < ahead) & ~actual.isnan()
        target = ((actual - problem.level) / problem.unit).clamp(-20, 20)
        parts.append((problem.inputs[known], target[known], windows.slot[:, None].expand_as(known)[known]))
    inputs, targets, slots = map(torch.cat, zip(*parts, strict=True))
    return inputs, targets, slots
