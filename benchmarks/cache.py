"""What makes the benchmarks resumable: the bases' forecasts and finished cells, kept outside the checkout."""

import hashlib
import json
import os
import sqlite3
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from tta_plugin.backbones import Backbone, Contexts, Forecast
from tta_plugin.backbones.precision import bfloat16_is_faster

FOLDER = Path(os.environ.get("TTA_PLUGIN_CACHE", Path.home() / ".cache" / "tta_plugin"))


class Cached(Backbone):
    """A quantile backbone that computes the forecast of each context once. Its mean is its median."""

    def __init__(self, backbone: Backbone, name: str, bfloat16: bool = False) -> None:
        self.bfloat16 = bfloat16 and bfloat16_is_faster(backbone.device)
        name += "-bfloat16" * self.bfloat16
        self.backbone, self.module, self.levels = backbone, backbone.module, backbone.levels
        self.context_length, self.prediction_length = backbone.context_length, backbone.prediction_length
        self.fixed_context, self.two_sided = backbone.fixed_context, backbone.two_sided
        self.covariates = backbone.covariates
        self.batch_factor = backbone.batch_factor
        FOLDER.mkdir(parents=True, exist_ok=True)
        self.store = sqlite3.connect(FOLDER / f"{name}.sqlite", timeout=600)
        self.store.execute("create table if not exists forecasts (context blob primary key, quantiles blob)")

    def passes(self, horizon: int) -> int:
        return self.backbone.passes(horizon)

    def forecast(self, contexts: Contexts) -> Forecast:
        if contexts.altered:
            return self.backbone.forecast(contexts)
        sizes = contexts.window.unique_consecutive(return_counts=True)[1].cpu()
        shown = zip(
            contexts.values.cpu().split(sizes.tolist()),
            contexts.dynamic().cpu().split(sizes.tolist()),
            strict=True,
        )
        keys = [self._key(window, covariates, contexts.horizon) for window, covariates in shown]
        query = "select quantiles from forecasts where context = ?"
        found = {key: row[0] for key in keys if (row := self.store.execute(query, (key,)).fetchone())}
        missing = torch.tensor([key not in found for key in keys])
        if missing.any():
            rows = replace(contexts[missing.repeat_interleave(sizes)], autocast=self.bfloat16)
            quantiles = self.backbone.run(rows).quantiles
            windows = quantiles.float().cpu().split(sizes[missing].tolist())
            absent = [key for key in keys if key not in found]
            new = {key: window.numpy().tobytes() for key, window in zip(absent, windows, strict=True)}
            with self.store:
                self.store.executemany("insert or replace into forecasts values (?, ?)", new.items())
            found |= new
        levels = self.levels or contexts.levels
        flat = np.frombuffer(b"".join(found[key] for key in keys), np.float32)
        quantiles = torch.tensor(flat).view(-1, contexts.horizon, len(levels)).to(contexts.values)
        return Forecast(quantiles[..., levels.index(0.5)], quantiles)

    @staticmethod
    def _key(window: torch.Tensor, covariates: torch.Tensor, horizon: int) -> bytes:
        padding = int(window.isnan().all(0).cumprod(0).sum())
        values = window[:, padding:].numpy().tobytes() + covariates[..., padding:].numpy().tobytes()
        return hashlib.sha1(values + f"{len(window)},{horizon}".encode()).digest()


def _version() -> str:
    root = Path(__file__).parent.parent
    sources = sorted([*root.glob("tta_plugin/**/*.py"), *root.glob("benchmarks/*.py")])
    return hashlib.sha1(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


CELLS = FOLDER / "cells" / _version()


def cell(measure: Callable[..., dict], *arguments: object) -> dict:
    """``measure(*arguments)``, kept until the library's or the benchmarks' source changes."""
    path = CELLS / ("-".join(map(str, (measure.__name__, *arguments))) + ".json")
    if not path.exists():
        found = measure(*arguments)
        CELLS.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(found))
    return json.loads(path.read_text())
