"""Frozen and adapted Chronos in a GluonTS backtest, on a CSV with a date column and one column per series."""

import sys

import pandas as pd
from chronos import BaseChronosPipeline
from gluonts.dataset.pandas import PandasDataset
from gluonts.dataset.split import split
from gluonts.ev.metrics import MAE, MSE
from gluonts.model import evaluate_model

from tta_plugin import TTAPredictor

HORIZON, WINDOWS = 24, 20

table = pd.read_csv(sys.argv[1], index_col=0, parse_dates=True)
_, template = split(PandasDataset(dict(table)), offset=-HORIZON * WINDOWS)
test_data = template.generate_instances(HORIZON, windows=WINDOWS)

pipeline = BaseChronosPipeline.from_pretrained("amazon/chronos-bolt-tiny")
for adapter in ("none", "dbcm", "blend"):
    predictor = TTAPredictor(base=pipeline, adapter=adapter)
    metrics = evaluate_model(predictor, test_data=test_data, metrics=[MSE(), MAE()])
    print(predictor, metrics.to_string(index=False), sep="\n")
