"""Memory and the saved state over 100,000 hourly ticks, with three steady series and guests that come and go.

The ticks are fed a thousand to a call, which equals one call each, and the state is reloaded in between.
"""

import resource
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from tta_plugin import TTAPredictor, backtest

from .common import show

TICKS, PER_CALL, HORIZON = 100_000, 1000, 24


def rows(folder: Path) -> Iterator[tuple[str, dict]]:
    random = np.random.default_rng(0)
    TTAPredictor("seasonal-naive", prediction_length=HORIZON).save(folder)
    for start in range(0, TICKS, PER_CALL):
        began, steps = time.perf_counter(), np.arange(start, start + PER_CALL)
        names = ["a", "b", "c", f"guest {start // 2000}"]
        values = 9 + np.sin(np.pi * steps / 12)[:, None] + random.normal(0, 0.3, (PER_CALL, len(names)))
        wide = pd.DataFrame(values, pd.to_datetime(steps, unit="h"), names)
        predictor = backtest(
            TTAPredictor.load(folder), wide, start=wide.index[1], step=1, progress=False
        ).predictor
        predictor.save(folder)
        if (done := start + PER_CALL) % 20_000 == 0 or done == 10_000:
            yield (
                f"{done:,} ticks",
                {
                    "Series held": str(len(predictor.ids)),
                    "State, MB": sum(path.stat().st_size for path in folder.iterdir()) / 1e6,
                    "Peak memory, MB": f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1.024e-3:.0f}",
                    "ms a tick": 1000 * (time.perf_counter() - began) / PER_CALL,
                },
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        show(rows(Path(directory)))
