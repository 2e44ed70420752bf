"""Synthetic shifts in the style of TTFBench (Grover and Etemad 2025). The formulas are ours."""

import numpy as np


def add_shifts(values: np.ndarray, intensity: float = 1.0, seed: int = 0) -> np.ndarray:
    """Add a trend, a slow wave, two lasting jumps and noise to each row of standardised ``(channels, time)``.

    All but the noise start from zero, so pass only the test period.
    """
    random = np.random.default_rng(seed)
    (channels, length) = values.shape
    time = np.arange(length)

    def draw(low: float, high: float, count: int) -> np.ndarray:
        return random.uniform(low, high, (channels, count, 1))

    breaks = np.sort(draw(0.1 * length, 0.9 * length, 2), axis=1)
    edges = np.pad(breaks, ((0, 0), (1, 1), (0, 0)), constant_values=((0, 0), (0, length), (0, 0)))
    progress = ((time - edges[:, :-1]) / np.diff(edges, axis=1)).clip(0, 1)
    trend = sum(draw(-1, 1, 3) * progress**power for power in (1, 2, 3)).sum(1)  # type: ignore[union-attr]
    phase = draw(0, 2 * np.pi, 1)
    wave = (np.sin(2 * np.pi * time / draw(length / 8, length / 2, 1) + phase) - np.sin(phase))[:, 0]
    jumps = (random.normal(size=(channels, 2, 1)) * (time >= draw(0.1 * length, 0.9 * length, 2))).sum(1)
    return values + intensity * (
        0.5 * trend + 0.15 * wave + 0.2 * jumps + 0.03 * random.normal(size=values.shape)
    )
