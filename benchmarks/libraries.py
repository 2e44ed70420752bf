"""Each base library's own way through a job: ``(job, our interface, base, their loop)``."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from . import bases
from .jobs import START, Job
from .networks import QUIET

Cases = Iterator[tuple[Job, str, Any, Callable[[], Any]]]


def _call_by_call(job: Job, predict: Callable[..., Any]) -> Callable[[], Any]:
    """The library is given only the rows that its model reads."""
    frames = [job.rows(end - job.context_length, end) for end in job.ends]
    return lambda: [predict(frame) for frame in frames]


def _entries(job: Job) -> list[dict[str, Any]]:
    return [{"start": START, "target": row} for row in job.contexts().reshape(-1, job.context_length)]


def chronos(name: str, *jobs: Job) -> Cases:
    pipeline, columns = (
        bases.pipeline(name),
        {"id_column": "unique_id", "timestamp_column": "ds", "target": "y"},
    )
    for job in jobs:
        predict = partial(pipeline.predict_df, prediction_length=job.horizon, **columns)
        yield job, "predict_df", pipeline, _call_by_call(job, predict)


def neuralforecast(name: str, **settings: Any) -> Cases:
    from neuralforecast import NeuralForecast, models

    for job in (Job(10, 2000, 50, 1), Job(300, 1000, 10, 24)):
        model = getattr(models, name)(
            h=job.horizon, input_size=job.context_length, max_steps=1, num_lr_decays=1, **settings | QUIET
        )
        forecaster, whole = NeuralForecast([model], freq="h"), job.rows()
        forecaster.fit(job.rows(0, job.history))
        rolling = {"n_windows": job.windows, "step_size": job.step, "use_fitted": True}
        yield job, "backtest", forecaster, partial(forecaster.cross_validation, whole, **rolling)
        yield job, "predict_df", forecaster, _call_by_call(job, forecaster.predict)


def gluonts() -> Cases:
    from gluonts.torch import TemporalFusionTransformerEstimator

    job = Job(30, 1000, 10, 24, context_length=168)
    with tempfile.TemporaryDirectory() as folder:
        trainer = {"max_epochs": 1, "default_root_dir": folder, "logger": False, "enable_progress_bar": False}
        estimator = TemporalFusionTransformerEstimator(
            "h", job.horizon, job.context_length, num_batches_per_epoch=1, trainer_kwargs=trainer
        )
        predictor, entries = estimator.train(_entries(job)), _entries(job)
    yield job, "predict", predictor, lambda: list(predictor.predict(entries))


def timesfm() -> Cases:
    import timesfm

    job = Job(8, 2000, 2, 24)
    model = timesfm.TimesFM_2p5_200M_torch.from_pretrained(
        "google/timesfm-2.5-200m-pytorch", torch_compile=False
    )
    model.compile(
        timesfm.ForecastConfig(max_context=job.context_length, max_horizon=128, per_core_batch_size=16)
    )
    yield (
        job,
        "predict",
        model,
        lambda: model.forecast(job.horizon, [entry["target"] for entry in _entries(job)]),
    )


def moirai() -> Cases:
    from uni2ts.model.moirai2 import Moirai2Forecast, Moirai2Module

    job, unused = Job(30, 1000, 10, 24), {"feat_dynamic_real_dim": 0, "past_feat_dynamic_real_dim": 0}
    sizes = {"d_model": 384, "d_ff": 1024, "num_layers": 6, "patch_size": 16, "max_seq_len": 512}
    module = Moirai2Module(attn_dropout_p=0, dropout_p=0, num_predict_token=4, **sizes)
    model = Moirai2Forecast(job.horizon, 1, context_length=job.context_length, module=module, **unused).eval()
    yield job, "predict", model, lambda: [model.predict(list(call)) for call in job.contexts()]


def toto() -> Cases:
    import toto2

    job, sizes = Job(30, 1000, 10, 24), {"patch_size": 32, "d_model": 256, "num_heads": 4, "num_layers": 4}
    layout = {"layer_group_size": 4, "num_variate_layers_per_group": 1, "variate_layer_first": False}
    model = toto2.Toto2Model(toto2.Toto2ModelConfig(**sizes, **layout, residual_attn_ratio=2.0)).eval()

    def forecast(target: torch.Tensor) -> torch.Tensor:
        ids = torch.zeros(target.shape[:2], dtype=torch.long)
        return model.forecast(
            {"target": target, "target_mask": target.isfinite(), "series_ids": ids}, job.horizon
        )

    yield job, "predict", model, lambda: [forecast(call) for call in torch.tensor(job.contexts())[:, :, None]]


LIBRARIES: dict[str, Callable[[], Cases]] = {
    "Chronos-Bolt tiny": partial(chronos, "chronos-bolt-tiny", Job(10, 2000, 50, 1), Job(300, 1000, 3, 1)),
    "Chronos-2": partial(chronos, "chronos-2", Job(8, 2000, 8, 1)),
    "NHITS": partial(neuralforecast, "NHITS"),
    "PatchTST": partial(neuralforecast, "PatchTST", hidden_size=32, n_heads=4, windows_batch_size=32),
    "GluonTS TFT": gluonts,
    "TimesFM 2.5": timesfm,
    "Moirai 2, random weights": moirai,
    "Toto 2, random weights": toto,
}
