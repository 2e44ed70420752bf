"""Which series have been silent for too long."""

import torch
from torch import Tensor

from ..arrays import NEVER
from ..state import State
from .index import SeriesIndex


class Expiry(State):
    """Counts silence in the steps by which the other series' own clocks move on.

    Clocks may stand years apart, so they cannot be compared. Instead each series adds its own steps to its
    ``progress``, and the stream's ``age`` is the furthest progress of any.
    """

    def __init__(self, expire_after: int, device: torch.device) -> None:
        self.expire_after = expire_after
        rows = {
            "counted": torch.tensor(NEVER),  # where its clock stood at the last review
            "progress": torch.tensor(0),
            "heard": torch.tensor(0),  # the age when it last reported
        }
        super().__init__({"age": torch.tensor(0), "expired": torch.tensor(0)}, rows)
        self.to(device)

    def review(self, index: SeriesIndex, step: int) -> Tensor:
        """Count the steps since the last review, and return the slots that expire at this step."""
        known = index.peek("known")
        # One leap, as after an outage of all series, never expires those that have yet to report.
        moved = (known - self["counted"]).clamp_(0, (self.expire_after + 1) // 2)
        self["progress"] = (self["progress"] + moved).where(self["counted"] > NEVER, self["age"])
        self["counted"] = known.clone()
        self["age"] = self["progress"].max().maximum(self["age"])
        self["heard"] = self["heard"].where(~index["reported"], self["age"])
        index["reported"].fill_(False)

        silent = self["age"] - self["heard"] >= self.expire_after
        overtaken = (known > NEVER) & (known < step)  # a run through the distant past expires nothing
        slots = (silent & overtaken).nonzero()[:, 0]
        self["expired"] += len(slots)
        return slots

    def skip(self, slots: Tensor) -> None:
        """Do not count how far these series have moved since the last review."""
        self["counted"][slots] = NEVER
