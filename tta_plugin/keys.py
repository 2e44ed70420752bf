"""How a series is named."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple


class SeriesKey(NamedTuple):
    id: Hashable
    channel: int | None = None
    """The row of a multivariate entry."""

    @property
    def name(self) -> Hashable:
        """For tables: the id, with the channel if it has one."""
        return self.id if self.channel is None else f"{self.id}[{self.channel}]"


def in_order(keys: Sequence[SeriesKey]) -> list[int]:
    """The keys' positions, in an order that does not depend on that of the input."""
    ranks = [(channel is not None, repr(id), channel or 0) for id, channel in keys]
    return sorted(range(len(ranks)), key=ranks.__getitem__)
