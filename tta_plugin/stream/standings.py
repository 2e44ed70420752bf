"""How several bases have lately done on each series: which one leads, and which are too far behind to count.

The guard weighs small differences well, but slowly. So large ones are settled here first. A series'
correction starts from its leader, and a base that is far behind makes no proposal. What is compared is the
logarithm of each base's recent absolute error, so a handicap of 0.1 is an error about 10% above the leader's.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..adapters import Feedback, Proposal, Windows
from ..arrays import NEVER, take_rows
from ..backbones import Forecast
from ..combine.chain import FrozenForecast, has_failed
from ..combine.lineup import Lineup
from ..combine.record import Blocks, Evidence
from ..state import State
from .experts import learners_pending
from .store import SeriesStore

HALF_LIFE = 16.0
"""In independent windows."""
LEAD_MARGIN = 0.1
"""A base takes the lead when it is ahead by so much."""
FAR_BEHIND = math.log(2)
"""A base that is behind by more, on a block of leads, makes no proposal for it."""
NEAR = 0.15
"""A base that is behind by so much has earned about a third of its head start in the guard."""
PRIOR = 8.0
CLEAR_PRIOR = 2.0
"""In windows: what draws a series to the others, in slight differences and in clear ones."""
WILD_ERROR = 10.0
"""An error counts as at most so many times the best base's, plus the series' scale."""
FAILURE = 1.25
"""A failure, or a window that a base was trained on, counts as so many times the leading base's error."""


class Standings(State):
    def __init__(self, store: SeriesStore, blocks: Blocks, bases: int, guard: bool) -> None:
        self.store = store
        self.blocks = blocks
        self.guarded = guard
        self.updates = 0
        """How often the handicaps have changed, so that a batch can tell if its leaders still hold."""
        rows = {
            "errors": torch.zeros(len(blocks), bases),
            "windows": torch.zeros(len(blocks)),
            "handicaps": torch.zeros(len(blocks) + 1, bases),  # by block, and then over the whole horizon
            "leader": torch.tensor(0),
            "failed_at": torch.full((bases,), NEVER),  # the latest cutoff whose failure was counted
        }
        super().__init__({"failures": torch.zeros(bases, dtype=torch.long)}, rows)
        self.to(store.device)
        medians = torch.zeros(store.task.horizon, bases)
        self.pending = learners_pending(store, medians=medians, used=torch.tensor(0))

    def line_up(self, windows: Windows, forecasts: list[Forecast]) -> Lineup:
        handicaps = self.peek("handicaps")[windows.slot, -1]
        handicaps = handicaps.scatter(1, self.peek("leader")[windows.slot, None], -torch.inf)
        return Lineup.of(forecasts, torch.stack([has_failed(each) for each in forecasts], 1), handicaps)

    def admitted(self, slot: Tensor) -> Tensor:
        """``(rows, horizon, bases)``: where each base is near enough to the series' leader to be weighed."""
        return (self.peek("handicaps")[slot, :-1] < FAR_BEHIND).index_select(1, self.blocks.of_lead)

    def proposals(self, frozen: FrozenForecast, lineup: Lineup, in_sample: Tensor) -> list[Proposal]:
        """Each base's forecast as a change from the leading one; NaN where it must not apply."""
        windows = frozen.windows
        counts = self.admitted(windows.slot).mT & windows.usable[:, None, None]
        counts &= lineup.comparable(in_sample)[..., None]
        counts.scatter_(1, lineup.leader[:, None, None].expand(-1, 1, counts.shape[2]), False)
        scale = windows.scale[:, None, None].where(counts, torch.nan)
        start = frozen.base.mean[:, None]
        means = ((lineup.means - start) / scale).float()
        quantiles = ((lineup.quantiles - start[..., None]) / scale[..., None]).float().sort().values
        return list(map(Proposal, means.unbind(1), quantiles.unbind(1)))

    def earned(self) -> list[Tensor]:
        """From 0 to 1 for each base: how near it is to the leader, in the mean over the series."""
        slots = self.store.index.started
        nearness = (-self.peek("handicaps")[slots, -1].clamp(min=0) / NEAR).exp()
        return list(nearness.scatter(1, self.peek("leader")[slots, None], 0.0).mean(0).nan_to_num())

    def record(self, windows: Windows, lineup: Lineup, in_sample: Tensor, batch: Tensor) -> None:
        """Keep the bases' medians until their actuals arrive, even where no correction could be made."""
        if self.guarded:
            scored = lineup.comparable(in_sample) & ~lineup.failed
            medians = windows.to_scale(lineup.quantiles[..., windows.task.levels.index(0.5)])
            medians = medians.where(scored[..., None], torch.nan).mT
            columns = {"medians": medians, "used": lineup.leader, "batch": batch, "spread": windows.spread}
            windows = replace(windows, usable=(windows.scale > 0) & scored.any(1))
            rows = self.pending.choose(windows)
            self.pending.add(windows, rows, take_rows(columns, rows))

    def count_failures(self, windows: Windows, failed: Tensor) -> None:
        """``failed`` is ``(rows, bases)``."""
        self["failures"] += failed.sum(0)
        cutoffs = windows.cutoff[:, None].where(failed, NEVER)
        self["failed_at"].scatter_reduce_(0, windows.slot[:, None].expand_as(failed), cutoffs, "amax")

    def withdraw(self, slot: Tensor, cutoff: int) -> None:
        self.pending.withdraw(slot, cutoff)
        failed_at = self.peek("failed_at")[slot]
        self["failures"] -= (failed_at == cutoff).sum(0)
        self.put("failed_at", slot, failed_at.where(failed_at != cutoff, NEVER))

    def review(self, batch: int) -> Tensor:
        """Score the actuals that have arrived, and rank again. Returns the slots whose leader changed."""
        for feedback, rows, table in self.pending.feedback(batch, whole_batches=False):
            self._note(feedback, table["medians"][rows], table["used"][rows])
        return self.rank(self.store.index.started)

    def rank(self, slots: Tensor) -> Tensor:
        """Set these series' handicaps and leaders. Returns those whose leader changed."""
        logs, windows = self._log_errors()
        weight = windows.clamp(max=PRIOR)
        others = ((weight * logs).sum(0) - weight * logs) / (weight.sum(0) - weight + PRIOR)
        leader = self.peek("leader")[slots]
        own, others = (_behind(table[slots], leader) for table in (logs, others))

        # Each series is drawn to the others, but far less where it clearly differs from them.
        windows = windows[slots]
        slight = (own - others).clamp(-FAR_BEHIND, FAR_BEHIND)
        clear = own - others - slight
        handicaps = others + slight * windows / (windows + PRIOR) + clear * windows / (windows + CLEAR_PRIOR)

        least, best = handicaps[:, -1].min(1)
        overtaken = least < -LEAD_MARGIN
        leader = best.where(overtaken, leader)
        self.put("leader", slots, leader)
        self.put("handicaps", slots, _behind(handicaps, leader))
        self.updates += 1
        return slots[overtaken]

    def _log_errors(self) -> tuple[Tensor, Tensor]:
        """``(slots, blocks + 1, bases)`` about their mean over the bases, and the windows behind them."""
        windows = self.peek("windows")[..., None]
        errors = self.peek("errors") / windows.clamp(min=1e-6)
        shares = (self.blocks.lengths / self.blocks.prediction_length)[:, None]
        errors, windows = (
            torch.cat([part, (part * shares).sum(1, keepdim=True)], 1) for part in (errors, windows)
        )
        logs = (errors + 1e-3).log()
        return logs - logs.mean(2, keepdim=True), windows

    def _note(self, feedback: Feedback, medians: Tensor, used: Tensor) -> None:
        evidence = Evidence(feedback, self.blocks, peers=1)
        horizon = feedback.task.horizon
        # Not the feedback's residual, which is limited: a base may be off by any amount.
        actual = self.store.values(feedback.slot, feedback.cutoff + horizon, horizon, feedback.cutoff)
        misses = (feedback.to_scale(actual)[..., None] - medians)[evidence.row, evidence.lead].abs()
        misses = misses.where(~misses.isnan(), FAILURE * misses.gather(1, used[evidence.row, None]))
        misses = misses.minimum(WILD_ERROR * misses.amin(1, keepdim=True) + 1).nan_to_num(0.0, 0.0)
        slots = evidence.slots
        keep = 0.5 ** (evidence.worth / HALF_LIFE)
        errors = evidence.total(misses * evidence.weight[:, None])
        self.put("errors", slots, self.peek("errors")[slots] * keep[..., None] + errors)
        self.put("windows", slots, self.peek("windows")[slots] * keep + evidence.worth)


def _behind(logs: Tensor, leader: Tensor) -> Tensor:
    """``(series, blocks, bases)``, measured from each series' leader."""
    return logs - logs.gather(2, leader[:, None, None].expand(-1, logs.shape[1], 1))
