"""A runner that times the frozen forecasts, and can keep them for later runs on the same data."""

import tempfile
import time
from collections.abc import Callable
from typing import IO

import numpy as np
import torch

from ..backbones import Contexts, Forecast
from ..data.panel import SeriesKey
from .runner import Runner


class Metered(Runner):
    """Kept forecasts go to a temporary file, because a long backtest's would not fit in memory."""

    def __init__(self, runner: Runner, keeps: bool) -> None:
        vars(self).update(vars(runner))
        self.seconds = 0.0
        self.progress: Callable[[Contexts], None] = lambda batch: None
        self._file: IO[bytes] | None = tempfile.TemporaryFile() if keeps else None  # noqa: SIM115
        self._rows: dict[tuple[SeriesKey, int], int] = {}
        self._shape: tuple[int, ...] = ()

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def answered(self, batch: Contexts) -> None:
        self.progress(batch)

    def forecast(self, contexts: Contexts) -> Forecast:
        if self._file is None:
            return self._timed(contexts)
        windows = list(zip(contexts.keys, contexts.cutoff.tolist(), strict=True))
        new = contexts.window.new_tensor([window not in self._rows for window in windows]).bool()
        new = torch.isin(contexts.window, contexts.window[new])
        if new.any():
            found = self._timed(contexts[new])
            parts = [found.mean[..., None], *([] if found.quantiles is None else [found.quantiles])]
            table = torch.cat(parts, 2).cpu().numpy()
            self._shape = table.shape[1:]
            held = self._file.seek(0, 2) // table[0].nbytes
            table.tofile(self._file)
            self._rows |= {windows[row]: held + at for at, row in enumerate(new.nonzero()[:, 0].tolist())}
        stored = np.memmap(self._file, float, "r").reshape(-1, *self._shape)
        rows = torch.tensor(stored[[self._rows[window] for window in windows]], device=self.device)
        return Forecast(rows[..., 0], rows[..., 1:] if rows.shape[2] > 1 else None)

    def _timed(self, contexts: Contexts) -> Forecast:
        began = time.perf_counter()
        found = super().forecast(contexts)
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self.seconds += time.perf_counter() - began
        return found
