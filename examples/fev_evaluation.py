"""A fev task, frozen and adapted: python fev_evaluation.py data.parquet, with id, timestamp and target."""

import sys

import fev

from tta_plugin import TTAPredictor

task = fev.Task(
    dataset_path=sys.argv[1],
    horizon=24,
    num_windows=5,
    seasonality=24,
    eval_metric="SQL",
    quantile_levels=[0.1, 0.5, 0.9],
)
for adapter in ("none", "blend"):
    predictor = TTAPredictor(
        "amazon/chronos-bolt-tiny",
        adapter,
        prediction_length=task.horizon,
        quantile_levels=task.quantile_levels,
    )
    predictions = []
    for window in task.iter_windows():  # in time order, so each window reveals the actuals of the last
        past, _ = fev.convert_input_data(window, adapter="gluonts", as_univariate=True)
        predictions.append(
            [
                {"predictions": forecast.quantile(0.5)}
                | {str(level): forecast.quantile(level) for level in task.quantile_levels}
                for forecast in predictor.predict(past)
            ]
        )
    print(adapter, task.evaluation_summary(predictions, model_name=adapter)["test_error"])
