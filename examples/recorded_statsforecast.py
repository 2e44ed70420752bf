"""Corrects statsforecast from its recorded cross-validation, then from each new forecast as it is made."""

from statsforecast import StatsForecast
from statsforecast.models import SeasonalNaive
from statsforecast.utils import generate_series

from tta_plugin import TTAPredictor, backtest

df = generate_series(5, freq="D", min_length=400, max_length=400, equal_ends=True)
models = StatsForecast([SeasonalNaive(season_length=7)], freq="D")
recorded = models.cross_validation(h=7, df=df, n_windows=30, step_size=7, level=[80])

result = backtest(TTAPredictor(recorded), df)
print(result)
forecast = result.predictor.predict_df(df, base_forecast=models.forecast(h=7, df=df, level=[80]))
print(forecast[["unique_id", "ds", "base", "mean", "status"]].head(7))
