"""Missing values, for bases that cannot take them. Time is the last axis."""

import torch
from torch import Tensor


def has_begun(values: Tensor) -> Tensor:
    """True from each row's first value on."""
    return (~values.isnan()).cummax(-1).values


def trimmed(values: Tensor) -> Tensor:
    """``(rows, time)`` without the columns before its first value, but with at least one."""
    return values[:, -max(1, int(has_begun(values).any(0).sum())) :]


def last_columns(values: Tensor, length: int) -> Tensor:
    """Exactly this many columns, cut or padded with NaN at the start."""
    return torch.nn.functional.pad(values, (length - values.shape[-1], 0), value=torch.nan)


def fill_gaps(values: Tensor) -> Tensor:
    """Fill NaN with the previous value, else the first one, else zero."""
    if not values.isnan().any():
        return values
    return values.nan_to_num().gather(-1, _previous(values))


def bridge_gaps(values: Tensor) -> Tensor:
    """Fill NaN along the line between its neighbours, and at the ends with the nearest value."""
    length = values.shape[-1]
    before = _previous(values)
    after = length - 1 - _previous(values.flip(-1)).flip(-1)
    share = (torch.arange(length, device=values.device) - before) / (after - before).clamp(min=1)
    known = values.nan_to_num()
    return known.gather(-1, before).lerp(known.gather(-1, after), share.to(values))


def _previous(values: Tensor) -> Tensor:
    """The position of the latest value at each step; before the first, the first's."""
    seen = ~values.isnan()
    position = torch.arange(values.shape[-1], device=values.device)
    first = seen.to(torch.uint8).argmax(-1, keepdim=True)
    return torch.where(seen, position, first).cummax(-1).values
