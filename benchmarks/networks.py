"""The DBCM paper's five trained backbones, small enough for two cores. Each is trained once and cached."""

import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional

from .cache import FOLDER
from .data import Panel

STEPS, BATCH, WIDTH = 600, 32, 32
QUIET = {
    "logger": False,
    "enable_progress_bar": False,
    "enable_checkpointing": False,
    "enable_model_summary": False,
}
TRANSFORMER = {"hidden_size": 64, "n_heads": 4, "dropout": 0.1, "learning_rate": 1e-3}
FROM_NEURALFORECAST = {
    "PatchTST": TRANSFORMER | {"encoder_layers": 2, "linear_hidden_size": 128, "windows_batch_size": 128},
    "iTransformer": TRANSFORMER | {"e_layers": 2, "d_ff": 128, "windows_batch_size": BATCH},
}


def by_channel(forecast: Callable[[Tensor], Tensor], context: Tensor) -> Tensor:
    """Apply a map of ``(rows, time)`` to ``(batch, time, channels)``."""
    return forecast(context.mT.flatten(0, 1)).unflatten(0, (len(context), -1)).mT


class Normalised(nn.Module):
    """Inside instance normalisation, through whose statistics no gradient flows, as in the paper."""

    def __init__(self, network: nn.Module, context_length: int) -> None:
        super().__init__()
        self.network, self.context_length = network, context_length

    def forward(self, context: Tensor) -> Tensor:
        mean = context.mean(1, keepdim=True).detach()
        deviation = (context.var(1, keepdim=True, correction=0) + 1e-5).sqrt().detach()
        return self.network((context - mean) / deviation) * deviation + mean


class DLinear(nn.Module):
    """NeuralForecast's network. Its own scalers would also scale the loss, which flat windows then swamp."""

    learning_rate = 1e-2

    def __init__(self, context_length: int, horizon: int, channels: int) -> None:
        from neuralforecast import models

        super().__init__()
        self.model = models.DLinear(h=horizon, input_size=context_length)

    def forward(self, context: Tensor) -> Tensor:
        return by_channel(lambda rows: self.model({"insample_y": rows[..., None]})[..., 0], context)


class FreTS(nn.Module):
    """Complex MLPs on the spectrum across channels and then along time (Yi et al. 2023)."""

    def __init__(self, context_length: int, horizon: int, channels: int, width: int = WIDTH // 2) -> None:
        super().__init__()
        self.embedding = nn.Parameter(torch.randn(width))
        self.weights = nn.Parameter(0.02 * torch.randn(2, width + 1, width, 2))
        self.head = nn.Sequential(
            nn.Linear(context_length * width, 128), nn.LeakyReLU(), nn.Linear(128, horizon)
        )

    def forward(self, context: Tensor) -> Tensor:
        embedded = hidden = context.mT[..., None] * self.embedding
        for axis, weight in zip((1, 2), torch.view_as_complex(self.weights), strict=True):
            spectrum = torch.fft.rfft(hidden, dim=axis, norm="ortho") @ weight[:-1] + weight[-1]
            spectrum = torch.view_as_complex(functional.softshrink(torch.view_as_real(spectrum).relu(), 0.01))
            hidden = torch.fft.irfft(spectrum, hidden.shape[axis], axis, "ortho")
        return self.head((hidden + embedded).flatten(2)).mT


class MICN(nn.Module):
    """A linear trend, and local then global convolutions at two scales on the rest (Wang et al. 2023)."""

    scales = (12, 16)

    def __init__(self, context_length: int, horizon: int, channels: int, width: int = WIDTH) -> None:
        super().__init__()
        self.horizon, length = horizon, context_length + horizon
        self.trend = nn.Linear(context_length, horizon)
        nn.init.constant_(self.trend.weight, 1 / context_length)
        self.embed = nn.Conv1d(channels, width, 3, padding=1)
        self.position = nn.Parameter(0.1 * torch.randn(width, length))
        self.branches = nn.ModuleList(
            nn.ModuleList(
                [
                    nn.Conv1d(width, width, scale, scale),
                    nn.Conv1d(width, width, length // scale),
                    nn.ConvTranspose1d(width, width, scale, scale),
                ]
            )
            for scale in self.scales
        )
        self.merge = nn.Conv1d(width * len(self.scales), width, 1)
        self.head = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, channels)
        )

    def forward(self, context: Tensor) -> Tensor:
        series = context.mT
        averages = [
            functional.avg_pool1d(functional.pad(series, (scale // 2,) * 2, "replicate"), scale + 1, 1)
            for scale in self.scales
        ]
        trend = torch.stack(averages).mean(0)
        hidden, outputs = self.embed(functional.pad(series - trend, (0, self.horizon))) + self.position, []
        for local, isometric, restore in self.branches:
            coarse = local(hidden).tanh()
            coarse = coarse + isometric(functional.pad(coarse, (coarse.shape[2] - 1, 0))).tanh()
            outputs.append(hidden + restore(coarse).tanh())
        return self.head(self.merge(torch.cat(outputs, 1)).mT[:, -self.horizon :]) + self.trend(trend).mT


NETWORKS = {**FROM_NEURALFORECAST, "DLinear": DLinear, "FreTS": FreTS, "MICN": MICN}


def long_frame(values: np.ndarray) -> pd.DataFrame:
    ids, steps = np.indices(values.shape).reshape(2, -1)
    return pd.DataFrame({"unique_id": ids, "ds": steps, "y": values.ravel()})


def neuralforecast(name: str, channels: int, context_length: int, horizon: int, **settings: Any) -> Any:
    """An unfitted ``NeuralForecast`` with one model."""
    from neuralforecast import NeuralForecast, models
    from neuralforecast.losses.pytorch import MSE

    logging.disable(logging.INFO)
    kind = getattr(models, name)
    settings = {
        "max_steps": STEPS,
        "num_lr_decays": 3,
        **FROM_NEURALFORECAST.get(name, {}),
        **settings,
        **QUIET,
    }
    settings |= {"n_series": channels} if kind.MULTIVARIATE else {}
    return NeuralForecast([kind(h=horizon, input_size=context_length, loss=MSE(), **settings)], freq=1)


def trained(name: str, panel: Panel, context_length: int, horizon: int) -> Any:
    """A torch module, or the folder of a ``NeuralForecast``."""
    train = panel.values[:, : panel.train_end]
    digest = hashlib.sha1(train.tobytes() + Path(__file__).read_bytes()).hexdigest()[:12]
    path = FOLDER / "networks" / f"{name}-{context_length}-{horizon}-{digest}"
    path.parent.mkdir(parents=True, exist_ok=True)
    if name in FROM_NEURALFORECAST:
        if not path.exists():
            forecaster = neuralforecast(name, len(train), context_length, horizon)
            forecaster.fit(long_frame(train))
            forecaster.save(str(path), save_dataset=False)
        return path
    torch.manual_seed(0)
    model = Normalised(NETWORKS[name](context_length, horizon, len(train)), context_length)
    if not path.exists():
        _fit(model, torch.tensor(train).float().T.unfold(0, context_length + horizon, 1).mT)
        torch.save(model.state_dict(), path)
    model.load_state_dict(torch.load(path))
    return model


def _fit(model: Normalised, windows: Tensor) -> None:
    optimiser = torch.optim.Adam(model.parameters(), getattr(model.network, "learning_rate", 1e-3))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
    for _ in range(STEPS):
        batch = windows[torch.randint(len(windows), (BATCH,))]
        optimiser.zero_grad()
        functional.mse_loss(
            model(batch[:, : model.context_length]), batch[:, model.context_length :]
        ).backward()
        optimiser.step()
        schedule.step()
