"""A backtest as one HTML page."""

import base64
import io
import warnings
from importlib.resources import files

import jinja2
import pandas as pd
from matplotlib import rc_context
from matplotlib.figure import Figure

from ..scores import ADAPTED, BASE, NAIVE
from .plots import PICTURES, forecasts
from .summary import BacktestScores
from .wording import table_html

LISTED_SERIES = 15
"""At each end of the ranking."""


def render(result: BacktestScores) -> str:
    table = result.by_series
    name = result.metric.upper()
    ranked = pd.concat(
        [table["gain"], table.xs(result.metric, axis=1, level=1)[[BASE, ADAPTED, NAIVE]]], axis=1
    )
    ranked = ranked.dropna(subset=BASE).sort_values("gain", ascending=False).rename_axis(None)
    rankings = {f"{name} by series": ranked}
    if len(ranked) > 2 * LISTED_SERIES:
        ranked = ranked.dropna()
        rankings = {
            f"{name} of the series helped most": ranked[:LISTED_SERIES],
            f"{name} of the series helped least": ranked[::-1][:LISTED_SERIES],
        }
    template = files(__package__).joinpath("report.html").read_text("utf-8")
    return jinja2.Template(template, autoescape=True).render(
        result=result,
        pictures=[
            (title, draw.__doc__, _picture(title, result), draw is forecasts)
            for title, draw in PICTURES.items()
        ],
        rankings=rankings,
        table=table_html,
    )


def _picture(title: str, result: BacktestScores) -> str:
    """An SVG in base64. Its text stays text, so the browser finds a font for any name."""
    draw = PICTURES[title]
    file = io.BytesIO()
    figure = Figure((10.4, 3) if draw is forecasts else (5.2, 3.1), layout="constrained")
    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings(action="ignore", category=UserWarning):
        draw(figure, result)
        figure.savefig(file, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return base64.b64encode(file.getvalue()).decode()
