"""How the gradient adapters learn by default: many passes over the forecasts that the stream remembers.

A *training* starts from the initial weights, and stops when the loss on the latest windows, which it holds
back, stops falling. Between trainings, a *refresh* takes a few steps as new actuals arrive.
"""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..arrays import NEVER, VALUES_PER_BATCH, known_mean
from ..state import State
from .trainer import THROUGH_BASE, WITHOUT_BASE, Learner, Trainer
from .weights import Arrays
from .windows import Feedback, Windows

FEWEST_CUTOFFS = 3
"""Two to train on, and one to hold back."""
HELD_BACK = 0.2
MOST_CHECKED_ROWS = 256
"""A training holds back this share of the windows. Its checks send about so many through the base."""
MOST_PASSES = 40
"""It passes over its windows at most so often."""
MOST_WORK = 2**29
"""For long horizons, its steps times the horizon squared are at most this."""
BASE_POINTS = 2**19
FEWEST_BASE_STEPS = 40
"""What it may spend on the input side, as steps times rows times the base's cost; and the least that pays."""
RETRAINING = 1.0
"""It trains again once the shares of new actuals since the last training add up to this."""
FEWEST_STEPS = 10
"""A refresh waits until it has earned so many steps."""
GAIN = 0.5
"""Where each gain starts. From the papers' 0.01 it would take thousands of steps to matter."""
LEVEL_HORIZONS = 4
LONGEST_LEVEL = 2048
LEVEL_LIMIT = 0.7
"""A series' recent mean covers so many horizons or steps, and a distance from it levels off at this."""


def centred[W: Windows](windows: W) -> W:
    """The same windows with zero near the series' recent mean, so that an old change of level is no news.

    A forecast that lies far from that mean is moved nearer: a linear map must not meet unheard-of levels.
    """
    length = min(LONGEST_LEVEL, LEVEL_HORIZONS * windows.task.horizon)
    size = 1 + VALUES_PER_BATCH // length
    parts = (windows[start : start + size] for start in range(0, len(windows), size))
    recent = torch.cat([known_mean(part.past(length), 1)[:, 0] for part in parts])
    own = windows.frozen.mean(1)
    distance = LEVEL_LIMIT * ((own - recent).nan_to_num() / LEVEL_LIMIT).tanh()
    shift = (own - distance) * windows.usable
    return replace(windows, loc=windows.loc + windows.scale * shift, frozen=windows.frozen - shift[:, None])


def rehearsal_arrays() -> tuple[Arrays, Arrays]:
    """What a state keeps of its trainings: shared arrays, and a series' own."""
    shared = {
        "kept.steps": torch.tensor(0),  # how many the last training found useful; 0 before the first
        "kept.significance": torch.zeros(()),  # of its gain on the held-back windows
        "kept.growth": torch.zeros(()),  # since the last training
        "kept.through_base": torch.tensor(False),
        "kept.has_quantiles": torch.tensor(False),
    }
    return shared, {"kept.rehearsed_to": torch.tensor(NEVER)}


def rehearse(learner: Learner, state: State, past: Feedback) -> None:
    """Train, refresh or wait, by how much of the ``past`` is new."""
    if len(past.cutoff[past.informative].unique()) < FEWEST_CUTOFFS:
        return
    growth = _new_share(past, state["kept.rehearsed_to"])
    stage = THROUGH_BASE if state["kept.through_base"] else WITHOUT_BASE
    steps = int(min(1.0, stage.renewal * growth) * state["kept.steps"])
    if not state["kept.steps"] or state["kept.growth"] + growth >= RETRAINING:
        past = _train(learner, state, centred(past))
    elif steps >= FEWEST_STEPS:
        Trainer(learner, state, centred(past), stage).refresh(steps)
        state["kept.growth"] += growth
    else:
        return
    last = _target_steps(past).where(past.revealed, NEVER).amax(1)
    state["kept.rehearsed_to"].scatter_reduce_(0, past.slot, last, "amax")


def _train(learner: Learner, state: State, past: Feedback) -> Feedback:
    """Train from the initial weights. Returns the windows that were not held back."""
    earlier, held_back = _split(past)
    trainer = partial(Trainer, learner, state, earlier)
    initial = learner.initial()
    for name, array in initial.items():
        state[name][...] = array.to(past.frozen.device)
    state["kept.has_quantiles"].fill_(bool(past.spread.any()))
    untrained = trainer(WITHOUT_BASE, held_back).losses(held_back)
    for name in initial:
        if name.endswith("gain"):
            state[name].clamp_(min=GAIN)

    # First the output side, which needs no pass through the base.
    group = int(torch.bincount(past.group).max())
    passes = MOST_PASSES * len(earlier) // max(WITHOUT_BASE.rows, group)
    most = max(FEWEST_STEPS, min(WITHOUT_BASE.steps, passes, MOST_WORK // past.task.horizon**2))
    stage = WITHOUT_BASE
    steps = trainer(stage, held_back).train(most)
    steps = max(steps, most // 4, FEWEST_STEPS)  # refreshes go on, in case errors appear later

    # Then both sides, if the base is cheap enough.
    step_cost = learner.base_cost * max(THROUGH_BASE.rows, group)
    affordable = BASE_POINTS // step_cost if step_cost else 0
    if affordable >= FEWEST_BASE_STEPS:
        checked = held_back[held_back.group % math.ceil(len(held_back) / MOST_CHECKED_ROWS) == 0]
        if useful := trainer(THROUGH_BASE, checked).train(min(most, affordable, THROUGH_BASE.steps)):
            stage = THROUGH_BASE
            steps = useful

    gains = untrained - trainer(stage, held_back).losses(held_back)
    state["kept.significance"].fill_(_significance(gains, held_back))
    state["kept.steps"].fill_(steps)
    state["kept.through_base"].fill_(stage.through_base)
    state["kept.growth"].zero_()
    state["kept.rehearsed_to"].fill_(NEVER)
    return earlier


def _split(past: Feedback) -> tuple[Feedback, Feedback]:
    """The windows to train on, and the latest ones. No target of those is a target of these."""
    cutoffs = past.cutoff[past.informative]
    held = max(1, int(HELD_BACK * len(cutoffs)))
    first = cutoffs[-held].maximum(cutoffs.unique()[FEWEST_CUTOFFS - 1])
    earlier = past[past.cutoff < first]
    revealed = earlier.revealed & (_target_steps(earlier) <= first)
    return replace(earlier, revealed=revealed), past[past.cutoff >= first]


def _significance(gains: Tensor, windows: Feedback) -> Tensor:
    """The t-statistic of the windows' mean gain. Those that overlap or share a group count for less."""
    horizon = windows.task.horizon
    worth = windows.worth * windows.informative
    shares = worth / worth.sum()
    mean = shares @ gains
    deviation = (shares @ (gains - mean).square()).sqrt()
    members = torch.bincount(windows.group)[windows.group]
    independent = (worth * windows.revealed.sum(1) / horizon / members.sqrt()).sum()
    return (mean / (deviation + 1e-6) * (independent - 1).clamp(min=0).sqrt()).nan_to_num()


def _new_share(past: Feedback, rehearsed_to: Tensor) -> float:
    """The share of the actuals that lie after ``rehearsed_to``. Overlapping windows count for less."""
    worth = past.revealed * past.gap[:, None].clamp(max=past.task.horizon)
    new = _target_steps(past) > rehearsed_to[past.slot, None]
    return int((worth * new).sum()) / max(1, int(worth.sum()))


def _target_steps(windows: Windows) -> Tensor:
    return windows.cutoff[:, None] + torch.arange(1, windows.task.horizon + 1, device=windows.slot.device)
