"""CSV and parquet files of series, as people save them."""

import csv
import re
import warnings
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from .frames import Columns
from .spellings import looks_like_date, read_number_columns, read_time_column
from .tables import find_column, missing_column, plain_name

LARGEST_FILE = 4 * 2**30
DELIMITERS = "\t;|,"
"""In order of preference: a comma may be a decimal one."""
TIME_NAMES = ("date", "datetime", "time")


@dataclass(frozen=True)
class Spelling:
    """How a text file writes its values, where the user has said so."""

    encoding: str = "utf-8-sig"
    decimal: str | None = None
    date_format: str | None = None
    timezone: str | None = None


def read_file(path: Path, columns: Columns, spelling: Spelling) -> tuple[pd.DataFrame, Hashable]:
    """The table with typed columns, and the name of its time column. Rows are numbered as in the file."""
    if (size := path.stat().st_size) > LARGEST_FILE:
        raise ValueError(f"{path} has {size / 2**30:.1f} GB, but the limit is {LARGEST_FILE // 2**30} GB.")
    if _is_parquet(path):
        df = pd.read_parquet(path)
        delimiter = None
        df = df if isinstance(df.index, pd.RangeIndex) else df.reset_index()
    else:
        df, delimiter = _read_text(path, spelling.encoding)
    if df.empty:
        raise ValueError(f"{path} has no rows of data.")
    time = _time_column(df, columns.time)
    if df[time].dtype == object and isinstance(df[time].iloc[0], str):
        df[time] = read_time_column(df[time], spelling.date_format, spelling.timezone)
    if delimiter is None:
        return df, time
    id = find_column(df, "id_column", columns.id)
    if "" in df and time != "":
        if (df[""] != np.arange(len(df)).astype(str)).any():
            raise ValueError(f"A column of {path} has values but no name.")
        df = df.drop(columns="")  # the row numbers that pandas writes
    if id is not None:
        df[id] = df[id].str.normalize("NFC").replace("", None)
        _require_one_spelling(df[id], df[time])
    values = [name for name in df.columns if name not in (id, time)]
    df[values] = read_number_columns(df[values], spelling.decimal, delimiter == ";")
    notes = [name for name in values if df[name].dtype == object and name not in columns.covariates]
    if id is None and notes and df[time].is_unique:
        warnings.warn(f"The columns {notes} hold text, so they are not forecast.", stacklevel=2)
        df = df.drop(columns=notes)
    return df.rename(columns={"": "ds"}), time or "ds"


def write_file(df: pd.DataFrame, path: Path) -> None:
    """Replace the file whole or not at all."""
    with TemporaryDirectory(prefix=f".{path.name}-", dir=path.parent) as scratch:
        temporary = Path(scratch, path.name)
        if _is_parquet(path):
            df.to_parquet(temporary, index=False)
        else:
            temporary.write_text(as_csv(df), "utf-8", newline="")
        temporary.replace(path)


def as_csv(df: pd.DataFrame) -> str:
    """A name that a spreadsheet would run as a formula gets an apostrophe before it."""

    def text(name: Hashable) -> Hashable:
        return f"'{name}" if isinstance(name, str) and re.match(r"\s*[=+\-@]|[\t\r]", name) else name

    return df.assign(**{df.columns[0]: df.iloc[:, 0].map(text)}).rename(columns=text).to_csv(index=False)


def _require_one_spelling(ids: pd.Series, times: pd.Series) -> None:
    """Names that are nearly the same, and never share a time, are probably one series."""
    names = ids.dropna().drop_duplicates()
    plain = names.map(plain_name)
    for _, alike in names[plain.duplicated(keep=False)].groupby(plain):
        if times[ids.isin(alike)].is_unique:
            raise ValueError(
                f"Rows {alike.index[0]} and {alike.index[1]} name the series {alike.iloc[0]!a} and "
                f"{alike.iloc[1]!a}. If they are one, spell them alike; if not, give them distinct names."
            )


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def _read_text(path: Path, encoding: str) -> tuple[pd.DataFrame, str]:
    """Every cell below the header as stripped text, without empty rows and columns; and the delimiter."""
    try:
        with path.open(encoding=encoding, newline="") as file:
            delimiter, header = _find_header(list(islice(file, 100)), path)
        cells = pd.read_csv(
            path, sep=delimiter, encoding=encoding, header=None, skiprows=header, dtype=str, na_filter=False,
            skip_blank_lines=False, skipinitialspace=True,
        )  # fmt: skip
    except (UnicodeError, csv.Error) as error:
        raise ValueError(
            f"{path} is not a CSV file in {encoding.removesuffix('-sig')}: save it as CSV UTF-8 or parquet, "
            "or pass encoding=..."
        ) from error
    except pd.errors.ParserError as error:
        raise ValueError(f"The rows of {path} do not match its header. {error}") from error
    cells = cells.apply(lambda column: column.str.strip())
    filled = cells != ""
    cells = cells.loc[filled.any(axis=1), filled.any()].set_axis(
        np.flatnonzero(filled.any(axis=1)) + header + 1
    )
    df = cells[1:].set_axis(cells.iloc[0].tolist(), axis=1)
    if df.columns.has_duplicates:
        raise ValueError(f"{path} has two columns named {df.columns[df.columns.duplicated()][0]!r}.")
    return df.copy(), delimiter


def _find_header(lines: list[str], path: Path) -> tuple[str, int]:
    """The delimiter, and the first row that names every column, so passing over titles."""
    for delimiter in DELIMITERS:
        rows = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter)]
        used = [row for row in rows if any(row)]
        body = used[len(used) // 2 :]
        if body and np.median([len(row) for row in body]) > 1:
            needed = {place for row in body for place, cell in enumerate(row) if cell}
            for number, row in enumerate(rows):
                named = {place for place, cell in enumerate(row) if cell}
                if named >= needed - {0} and len(row) > 1 and not "".join(row).startswith("#"):
                    return delimiter, number
    raise ValueError(f"{path} holds no table with a header, a time column and values.")


def _time_column(df: pd.DataFrame, name: Hashable | None) -> Hashable:
    found = find_column(df, "timestamp_column", name)
    candidates = [
        *([] if found is None else [found]),
        *(column for usual in TIME_NAMES for column in df.columns if str(column).casefold() == usual),
        *(column for column in df.columns if looks_like_date(df[column].iloc[0])),
    ]
    if not candidates:
        raise missing_column(df, "timestamp_column")
    if looks_like_date(candidates[0]):
        raise ValueError(f"The file has no header: its first row already holds the time {candidates[0]!r}.")
    return candidates[0]
