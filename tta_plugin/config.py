"""The choices that shape a stream, and the limits on them."""

from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal

from .arrays import DECILES

if TYPE_CHECKING:
    from .adapters import Adapter

LONGEST_HORIZON = 10_000
LONGEST_CONTEXT = 100_000
LONGEST_HISTORY = 1_000_000
MOST_LEVELS = 200
MOST_BASES = 16
MOST_SERIES = 1_000_000
MOST_SHARDS = 10_000
MOST_FILLED_ROWS = 500_000_000
MOST_WINDOWS = 50_000_000
MOST_PATH_STEPS = 1_000_000
"""Of all the paths of one forecast together."""
MOST_PATH_VALUES = 500_000_000
LARGEST_STATE_GB = 64

Bounds = tuple[float | None, float | None] | Literal["auto"] | None


@dataclass(frozen=True)
class Settings:
    """The arguments of ``TTAPredictor`` that the loop needs, checked."""

    adapters: tuple["Adapter", ...]
    presets: tuple[str, ...]
    """The names, such as ``"blend"``, by which some of them were chosen."""
    quantile_levels: tuple[float, ...]
    warmup: int | Literal["auto"]
    guard: bool
    calibrate: bool
    bounds: Bounds
    counts: bool | Literal["auto"]
    seed: int
    history_length: int
    expire_after: int
    max_gap: int | None
    holidays: Any
    hierarchy: tuple[tuple[Any, Any], ...]

    def __post_init__(self) -> None:
        if not self.quantile_levels or not all(0 < level < 1 for level in self.quantile_levels):
            raise ValueError(
                f"quantile_levels must lie strictly between 0 and 1, not {self.quantile_levels}."
            )
        if self.warmup != "auto":
            require_count("warmup, unless 'auto',", self.warmup, least=0)
        if self.counts not in ("auto", True, False):
            raise ValueError(f"counts must be 'auto', True or False, not {self.counts!r}.")
        require_count("seed", self.seed, least=0)
        require_count("The number of quantile_levels", len(self.quantile_levels), most=MOST_LEVELS)
        require_count("history_length", self.history_length, most=LONGEST_HISTORY)
        if self.max_gap is not None:
            require_count("max_gap", self.max_gap)
        require_count("expire_after", self.expire_after)
        if self.bounds not in ("auto", None):
            if not isinstance(self.bounds, tuple) or len(self.bounds) != 2:
                raise ValueError(f"bounds must be 'auto', None or (low, high), not {self.bounds!r}.")
            low, high = self.bounds
            if low is not None and high is not None and not low <= high:
                raise ValueError(f"bounds must have low <= high, not {self.bounds}.")

    @property
    def levels(self) -> tuple[float, ...]:
        """The levels that the loop works with: those asked for, and always the deciles."""
        return tuple(sorted({*DECILES, *self.quantile_levels}))


def require_count(name: str, value: Any, least: int = 1, most: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    if most is not None and int(value) > most:
        raise ValueError(f"{name} is {value:,}, but the limit is {most:,}.")
