"""Finds a series' period in its data, where the frequency's own is not it."""

import torch
from torch import Tensor

WINDOW = 4096
LONGEST = 512
REPEATS = 6


def find_season(values: Tensor, usual: int) -> Tensor:
    """The season of each row of ``(rows, time)``, which is centred and NaN where missing.

    The mean squared change over a lag dips at a period. A series keeps the ``usual`` season unless
    another lag, repeated often enough, dips deeply and to half of what the usual one does.
    """
    values = values[:, -WINDOW:]
    known = (~values.isnan()).to(values)
    values = values.nan_to_num()
    lags = torch.arange(max(LONGEST, usual) + 2, device=values.device)
    size = 1 << (values.shape[1] + len(lags)).bit_length()
    x, square, mask = (torch.fft.rfft(part, size) for part in (values, values.square(), known))
    change = torch.fft.irfft(2 * ((square * mask.conj()).real - x.abs().square()), size)[:, : len(lags)]
    pairs = torch.fft.irfft(mask.abs().square(), size)[:, : len(lags)]
    change = change.clamp(min=0) / pairs.clamp(min=1)
    depth = change / change.cummax(1).values.clamp(min=1e-12)
    dips = (change <= change.roll(1, 1)) & (change <= change.roll(-1, 1)) & (pairs >= (REPEATS - 1) * lags)
    depth = depth.where(dips & (lags > 1) & (lags <= LONGEST), torch.inf)
    best = depth.amin(1, keepdim=True)
    lag = (depth <= best + 0.1).to(torch.uint8).argmax(1)  # the shortest of the deep ones, not a multiple
    better = best[:, 0] < 0.5
    if usual > 1:
        halved = change.gather(1, lag[:, None])[:, 0] + 0.01 < change[:, usual] / 2
        better &= (lag % usual > 0) & (halved | (pairs[:, usual] < usual / 2))
    return torch.where(better, lag, usual)
