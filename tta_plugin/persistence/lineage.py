"""How a predictor's bases descend from the saved ones, and the saved arrays rearranged to fit them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..stream.metrics import forecast_names
from .migrations import Arrays


@dataclass(frozen=True)
class Lineage:
    saved: int
    """How many bases the state had."""
    origins: tuple[int | None, ...]
    """Each base's position among them; ``None`` for a new one."""
    retrained: tuple[bool, ...]

    @classmethod
    def unchanged(cls, bases: int) -> "Lineage":
        return cls(bases, tuple(range(bases)), (False,) * bases)

    @property
    def is_unchanged(self) -> bool:
        return self == self.unchanged(self.saved)

    @property
    def kept(self) -> list[int | None]:
        """Each base's saved position if its record still holds, else ``None``."""
        return [None if changed else old for old, changed in zip(self.origins, self.retrained, strict=True)]

    @property
    def keeps_any(self) -> bool:
        return any(old is not None for old in self.kept)

    def lost_leader(self, standings: Arrays | None, slots: int) -> np.ndarray:
        """``(slots,)``: whether the base that a series' corrections started from is gone or retrained."""
        leader = np.zeros(slots, int) if standings is None else standings["leader"][:slots]
        return ~np.isin(leader, [old for old in self.kept if old is not None])

    def standings(self, saved: Arrays | None, blank: Arrays) -> Arrays:
        """A base with no record starts level with each series' leader. ``blank`` has rows for all series."""
        if saved is None:
            return blank | {"leader": np.full_like(blank["leader"], self.origins.index(0))}
        leader = saved["leader"]
        moved = np.array(
            [self.origins.index(old) if old in self.origins else -1 for old in range(self.saved)]
        )
        found = dict(saved)
        for name in ("errors", "handicaps"):
            leading = np.take_along_axis(saved[name], leader[:, None, None], 2)
            found[name] = _columns(saved[name], self.kept, 2, fill=leading)
        found |= {name: _columns(saved[name], self.kept, -1) for name in ("failed_at", "failures")}
        next_best = np.where(np.isnan(np.array(self.kept, float)), np.inf, found["handicaps"][:, -1]).argmin(
            1
        )
        return found | {"leader": np.where(moved[leader] < 0, next_best, moved[leader])}

    def pending(self, saved: Arrays) -> Arrays:
        """An adapter's waiting windows, with NaN for the forecasts of a base that did not make them."""
        others = {name: array for name, array in saved.items() if name != "lineup"}
        if len(self.origins) == 1:
            return others
        leading = np.concatenate([saved["frozen"][..., None], saved["spread"]], -1)[:, None]
        lineup = _columns(saved.get("lineup", leading), self.kept, 1, fill=np.full_like(leading, np.nan))
        return others | {"lineup": lineup}

    def metrics(self, saved: Arrays) -> Arrays:
        """The running errors of a base with no record start afresh. Those of the forecasts as issued stay."""
        before = forecast_names([str(old) for old in range(self.saved)] if self.saved > 1 else [])
        names = [str(old) if self.saved > 1 or old is None else "base" for old in self.kept]
        wanted = forecast_names(names if len(names) > 1 else [])
        places = [before.index(name) if name in before else None for name in wanted]
        return saved | {"sums": _columns(saved["sums"], places, 2)}


def _columns(
    array: np.ndarray, places: Sequence[int | None], axis: int, fill: np.ndarray | None = None
) -> np.ndarray:
    """These places along the axis, with ``fill``, by default zeros, for a ``None``."""
    fill = np.zeros_like(array.take([0], axis)) if fill is None else fill
    return np.concatenate([fill if place is None else array.take([place], axis) for place in places], axis)
