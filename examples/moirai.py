"""Two-sided DBCM on Moirai: python moirai.py data.csv [HUB_ID_OR_FOLDER]. The CSV has a column per series."""

import sys

import pandas as pd

from tta_plugin import TTAPredictor, backtest

table = pd.read_csv(sys.argv[1], index_col=0, parse_dates=True)
base = sys.argv[2] if len(sys.argv) > 2 else "Salesforce/moirai-2.0-R-small"
predictor = TTAPredictor(base, ["blend", "dbcm"], prediction_length=24, context_length=256)
print(backtest(predictor, table, n_windows=10))
