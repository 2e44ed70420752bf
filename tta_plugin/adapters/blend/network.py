"""Small quantile networks, pooled over all series, that learn from their history and what drove it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from tqdm.auto import tqdm

from ...arrays import DECILES, NEVER, VALUES_PER_BATCH
from ...state import State
from ..adamw import AdamW, scheduled
from ..deciles import at_levels, scored_loss
from ..protocol import Adapter, Proposal, require_positive
from ..weights import Arrays, uniform
from ..windows import Task, Windows
from .drivers import covariate_scales, lacks_covariates
from .examples import (
    HEIGHT_UNIT,
    LEADS_PER_WINDOW,
    Examples,
    draw_examples,
    input_count,
    problem_of,
    structure,
)
from .features import Features, seasonal_features

MEMBERS = 2
"""Networks that start apart, see other batches, and are averaged."""
LAYERS = ("first", "first_bias", "second", "second_bias", "last", "last_bias", "skip")
HIDDEN = (96, 64)
EMBEDDING = 4
ROWS_PER_STEP = 256
REUSE = 2
"""How often one training sees each example that it has drawn."""
RENEWAL = 10
SETTLED_RENEWAL = 3
SETTLED = 2.5
"""New values earn training steps: a whole training for each tenth by which the history grows.

Once it has taken so many times ``steps``, it only needs to keep up, and earns one for each third.
"""
FEWEST_STEPS = 30
FEWEST_ROWS = 4096
"""It waits until so many steps are earned, or a whole training if that is shorter; and draws so many rows."""
SCARCE = 3000
SCARCE_DECAY = 3.0
SCARCE_NOISE = 0.15
"""With so few steps of history in all, this decay and noise on the inputs are added; with more, less."""
CLEAR_STRUCTURE = 0.04
"""A history with this much earns the whole head start. On a random walk the network can only do harm."""


@dataclass(frozen=True, kw_only=True)
class Network(Adapter):
    """Forecasts the mean and the deciles from seasonal profiles, the calendar, holidays and covariates.

    It learns from history alone, so it needs no pass through the base. Where a future covariate is
    missing that it has come to rely on, it leaves the forecast to the others.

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
    head_start = 0.4

    steps: int = 1000
    learning_rate: float = 0.01
    weight_decay: float = 0.1

    def __post_init__(self) -> None:
        require_positive(self, "steps", "learning_rate")

    def start(self, task: Task) -> State:
        generator = torch.Generator().manual_seed(task.seed)
        inputs = input_count(task) + EMBEDDING
        outputs = 2 + len(DECILES)
        weights = {
            "first": uniform(generator, MEMBERS, inputs, HIDDEN[0], bound=inputs**-0.5),
            "first_bias": uniform(generator, MEMBERS, 1, HIDDEN[0], bound=0.1),
            "second": uniform(generator, MEMBERS, *HIDDEN, bound=HIDDEN[0] ** -0.5),
            "second_bias": torch.zeros(MEMBERS, 1, HIDDEN[1]),
            "last": uniform(generator, MEMBERS, HIDDEN[1], outputs, bound=0.01),
            "last_bias": torch.zeros(MEMBERS, 1, outputs),
            "skip": torch.zeros(MEMBERS, inputs, outputs),
        }
        rows = {
            "embedding": torch.zeros(EMBEDDING),
            "covariate_scales": torch.zeros(len(task.dynamic_covariates), 3, dtype=torch.float64),
            "studied": torch.tensor(NEVER),
        }
        return State(weights | {"steps_taken": torch.tensor(0), "structure": torch.zeros(())}, rows)

    def period(self, windows: Windows) -> int:
        return max(4, windows.task.horizon // 2)

    def earned(self, state: State) -> Tensor:
        return (state["structure"] / CLEAR_STRUCTURE).clamp(0, 1)

    def propose(self, state: State, windows: Windows) -> Proposal:
        if not state["steps_taken"]:
            return Proposal(windows.frozen)
        features = windows.precomputed(seasonal_features)
        size = 1 + VALUES_PER_BATCH // (windows.task.horizon * input_count(windows.task))
        batches = (slice(start, start + size) for start in range(0, len(windows), size))
        found = torch.cat(
            [
                _mean_and_deciles(state, windows[rows], Features(*(each[rows] for each in features)))
                for rows in batches
            ]
        )
        found[lacks_covariates(windows, state["covariate_scales"][windows.slot])] = torch.nan
        return Proposal(found[..., 0], at_levels(found[..., 1:], windows.task.levels))

    def study(self, state: State, series: Windows) -> None:
        unseen = series[state["studied"][series.slot] == NEVER]
        state["covariate_scales"][unseen.slot] = covariate_scales(unseen)
        # The cutoffs to learn from: all but the first, which have too little behind them.
        held = (series.length - (2 * series.season).minimum(series.length // 3).clamp(min=4)) * series.usable
        series = series[held > 0]
        held = held[held > 0]
        growth = _growth(state["studied"], series, held)
        available = int(held.sum()) * min(LEADS_PER_WINDOW, series.task.prediction_length)
        whole = max(1, min(self.steps, available // ROWS_PER_STEP))  # at most one pass over all examples
        renewal = RENEWAL if state["steps_taken"] < SETTLED * self.steps else SETTLED_RENEWAL
        steps = int(min(1.0, renewal * growth) * whole)
        if steps < min(FEWEST_STEPS, whole):
            return

        seen = series[state["studied"][series.slot] > NEVER]  # the others were measured above
        state["covariate_scales"][seen.slot] = covariate_scales(seen)
        state["studied"][series.slot] = series.cutoff
        rows = min(available, max(steps * ROWS_PER_STEP // REUSE, FEWEST_ROWS))
        generator = torch.Generator().manual_seed((series.task.seed + int(series.cutoff.max())) % 2**62)
        examples = draw_examples(series, held, rows, state["covariate_scales"], generator)
        if len(examples.target):
            novelty = min(1.0, max(3 * growth, 0.03))  # the less is new, the more gently it learns
            state["structure"].lerp_(structure(examples), novelty)
            rate = self.learning_rate * novelty**0.6
            self._train(state, examples, steps, rate, min(1, SCARCE / int(held.sum())), generator)

    def _train(
        self,
        state: State,
        examples: Examples,
        steps: int,
        rate: float,
        scarcity: float,
        generator: torch.Generator,
    ) -> None:
        inputs, target, unit, slot = examples
        slots, index = slot.unique(return_inverse=True)
        weights = {name: state[name] for name in LAYERS}
        weights["embedding"] = state["embedding"][slots]
        weights = {name: array.detach().requires_grad_() for name, array in weights.items()}  # not copies
        decay = self.weight_decay + SCARCE_DECAY * scarcity
        optimiser = AdamW(list(weights.values()), decay)
        shape = (MEMBERS, ROWS_PER_STEP)
        draws = torch.randint(len(target), (steps, *shape), generator=generator).to(target.device)
        noise = SCARCE_NOISE * scarcity * torch.randn(*shape, inputs.shape[1], generator=generator)
        noise[..., 0] = 0  # the height says where zero lies
        noise = noise.to(inputs.device)
        emphasis = (unit / unit.mean()).sqrt()  # between equal voices for all windows and the loss as scored
        for step, rows in enumerate(tqdm(draws, "Training", unit="step", delay=1, leave=False, disable=None)):
            optimiser.zero_grad()
            with torch.enable_grad():
                embedding = functional.embedding(index[rows], weights["embedding"])
                batch = torch.cat([functional.embedding(rows, inputs) + noise, embedding], 2)
                losses = scored_loss(target[rows, None] - _forecast(weights, batch))
                (losses * emphasis[rows]).mean(1).sum().backward()
            optimiser.step(scheduled(rate, step, steps))
        state["embedding"][slots] = weights["embedding"].detach()
        state["steps_taken"] += steps


def _growth(studied: Tensor, series: Windows, held: Tensor) -> float:
    """The share of these series' ``held`` cutoffs that is new since they were ``studied``."""
    new = held.minimum(series.cutoff - studied[series.slot]).clamp(min=0)
    if not new.any():
        return 0.0
    others = max(1.0, int((studied > NEVER).sum()) / len(series))  # newcomers earn only their share of all
    return int(new.sum()) / int(held.sum()) / others


def _mean_and_deciles(state: State, windows: Windows, features: Features) -> Tensor:
    """``(rows, horizon, 1 + deciles)``: the members' average, on the series' scale."""
    leads = torch.arange(windows.task.horizon, device=windows.slot.device)
    problem = problem_of(windows, features, leads, state["covariate_scales"])
    embedding = state["embedding"][windows.slot, None].expand(-1, len(leads), -1)
    inputs = torch.cat([problem.inputs, embedding], 2).flatten(0, 1)
    found = _forecast(state.arrays, inputs.expand(MEMBERS, -1, -1)).mean(0).unflatten(0, (len(windows), -1))
    return problem.level[..., None] + problem.unit[..., None] * found


def _forecast(weights: Arrays, inputs: Tensor) -> Tensor:
    """``(members, rows, 1 + deciles)``: the mean, and the deciles as the median and positive gaps from it."""

    def layer(name: str, values: Tensor) -> Tensor:
        return weights[f"{name}_bias"].mT.baddbmm(weights[name].mT, values)

    inputs = inputs.mT  # with the rows on the last axis, the few outputs are far quicker to work on
    hidden = functional.gelu(layer("first", inputs))
    hidden = functional.gelu(layer("second", hidden))
    outputs = layer("last", hidden).baddbmm(weights["skip"].mT, inputs)
    gate, skew, median, gaps = outputs.split([1, 1, 1, 8], 1)
    below, above = (0.3 * functional.softplus(gaps)).unflatten(1, (2, 4)).cumsum(2).unbind(1)
    found = median + torch.cat([0.3 * skew, -below.flip(1), torch.zeros_like(median), above], 1)

    # The gate multiplies all of it, as measured from zero: by 0 for a closure, or by up to 1.37.
    height = HEIGHT_UNIT * inputs[:, :1]
    factor = (gate + 1).sigmoid() * (1 + 1 / math.e)
    return ((found + height) * factor - height).mT
