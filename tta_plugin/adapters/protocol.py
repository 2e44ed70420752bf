"""What the loop asks of an adapter."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from numbers import Real
from typing import ClassVar

import numpy as np
from torch import Tensor

from ..state import State
from .windows import Feedback, Task, Windows


@dataclass(frozen=True)
class Proposal:
    """A corrected forecast, in scaled units."""

    mean: Tensor
    """``(rows, horizon)``"""
    quantiles: Tensor | None = None
    """``(rows, horizon, levels)``. If left out, the base's quantiles move with the mean."""


class Adapter(ABC):
    """A way to correct forecasts. The object holds settings; all that it learns goes in its ``State``."""

    learns_from_errors: ClassVar[bool] = True
    """If false, ``learn`` is never called, and no window is kept waiting for this adapter."""

    reads_group: ClassVar[bool] = True
    """If false, a proposal reads no other row, so a large group may come in parts, which saves memory."""

    reads_covariates: ClassVar[bool] = False
    """If true, all further columns are kept for ``Windows.covariates``, not only those that are named."""

    head_start: ClassVar[float] = 0.0
    """A weight that the guard gives it until the record says otherwise. With 0, it must first show a gain."""

    warmup_points: ClassVar[int] = 0
    """If it needs many past forecasts: what the automatic warm-up may spend on them, in steps of context."""

    version: ClassVar[int] = 1
    """Raise it when the arrays of the state change. Arrays that a saved state lacks then start afresh."""

    @abstractmethod
    def start(self, task: Task) -> State:
        """The state before anything is learned."""

    @abstractmethod
    def propose(self, state: State, windows: Windows) -> Proposal:
        """Correct the frozen forecasts, leaving ``state`` as it is.

        The rows may have several cutoffs, so a row may depend only on rows of its own ``windows.group``.
        """

    def learn(self, state: State, feedback: Feedback) -> None:  # noqa: B027
        """Update ``state`` from earlier windows and what has been revealed of their targets."""

    def rehearse(self, state: State, past: Feedback) -> None:  # noqa: B027
        """Learn from all the windows that the stream remembers, most of which it has seen before.

        If an adapter has this method and ``task.warms_up``, it is called in place of ``learn``.
        """

    def study(self, state: State, series: Windows) -> None:  # noqa: B027
        """Learn from history alone. ``series`` has a row per series, at its latest step, with no forecast.

        It is called for a new series before its first proposal, and for all series after ``learn``.
        """

    def period(self, windows: Windows) -> int:
        """The steps from these windows, which open a batch, to the next call of ``learn``."""
        return windows.task.horizon

    def earned(self, state: State) -> Tensor | float:
        """From 0 to 1: how far its own evidence justifies a weight before the guard has seen a gain."""
        return float(self.head_start > 0)

    def forget(self, state: State, peers: Tensor, channel: Tensor) -> None:  # noqa: B027
        """Drop what the slots ``peers`` learned about the members of their group at ``channel``.

        Those members have left, and newcomers will take their places. The loop clears their own rows.
        """

    def migrate(self, arrays: dict[str, np.ndarray], version: int) -> dict[str, np.ndarray]:
        """Turn the arrays of a state that was saved at ``version`` into those of the next version."""
        return arrays

    def describe(self, task: Task) -> str:
        """A short name that also says how the adapter runs on this base."""
        return type(self).__name__


def require_positive(adapter: Adapter, *names: str) -> None:
    """Check that these settings are positive numbers or ``None``."""
    for name in names:
        value = getattr(adapter, name)
        if value is not None and not (isinstance(value, Real) and value > 0):  # type: ignore[operator]
            raise ValueError(f"{name} must be positive, not {value!r}.")


def require_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, not {value!r}.")
