"""How a series is named."""

from collections.abc import Hashable
from typing import NamedTuple


class SeriesKey(NamedTuple):
    id: Hashable
    channel: int | None = None
    """The row of a multivariate entry."""

    @property
    def name(self) -> Hashable:
        """For tables: the id, with the channel if it has one."""
        return self.id if self.channel is None else f"{self.id}[{self.channel}]"

    def order(self) -> tuple[bool, str, int]:
        """A sort key that does not depend on the order of the input."""
        return self.channel is not None, repr(self.id), self.channel or 0
