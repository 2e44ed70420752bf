"""For adapters that forecast a mean and the nine deciles: their loss, and the other quantile levels."""

from torch import Tensor
from torch.nn import functional

from ..arrays import DECILES, interpolate

SMOOTHING = 0.012
"""The pinball loss is rounded off over this width. At a sharp corner, rounding errors would grow."""


def scored_loss(miss: Tensor) -> Tensor:
    """Of ``(..., 1 + deciles)`` actuals minus forecasts: the pinball loss and the mean's squared error."""
    below = functional.softplus(-miss[..., 1:], beta=1 / SMOOTHING)
    pinball = miss.new_tensor(DECILES) * miss[..., 1:] + below
    return pinball.mean(-1) + mean_loss(miss[..., 0])


def mean_loss(miss: Tensor) -> Tensor:
    """A squared error that turns linear for wild values."""
    return 0.2 * ((miss.square() + 9).sqrt() - 3)


def at_levels(deciles: Tensor, levels: tuple[float, ...]) -> Tensor:
    """``(..., 9)`` to ``(..., levels)``, on the logistic scale: real tails are heavier than normal ones."""
    wanted, known = (deciles.new_tensor(each).logit() for each in (levels, DECILES))
    return interpolate(wanted, known, deciles)
