"""Sentences and tables, for a terminal and for a page."""

from collections.abc import Sequence
from html import escape
from typing import Any

import pandas as pd

Sections = Sequence[tuple[str, pd.DataFrame]]


def percent_gain(error: Any, base_error: Any) -> Any:
    return 100 * (1 - error / base_error)


def printable(name: Any) -> str:
    """A name on one line, without control characters: they would break a picture or steer a terminal."""
    return "".join(
        each if each.isprintable() else "\N{REPLACEMENT CHARACTER}" for each in " ".join(str(name).split())
    )


def failure_lines(failures: pd.Series) -> list[str]:
    """A sentence for each base that failed."""
    return [
        f"The base {name!r} failed in {count:,} forecasts, which its errors leave out."
        for name, count in failures.items()
        if count
    ]


def _style(table: pd.DataFrame) -> dict[str, Any]:
    percents = {name: "{:+.1f}".format for name in table.columns if str(name).endswith(("gain", "%"))}
    return {"float_format": "{:.5g}".format, "formatters": percents, "na_rep": "-"}


def table_html(table: pd.DataFrame) -> str:
    return table.to_html(border=0, escape=True, **_style(table))


def as_text(lines: Sequence[str], sections: Sections) -> str:
    tables = [f"{title}\n{table.to_string(**_style(table))}" for title, table in sections]
    return "\n\n".join(["\n".join(lines), *tables]).strip()


def as_html(lines: Sequence[str], sections: Sections) -> str:
    tables = [f"<h4>{escape(title)}</h4>{table_html(table)}" for title, table in sections]
    return "".join([*(f"<p>{escape(line)}</p>" for line in lines), *tables])
