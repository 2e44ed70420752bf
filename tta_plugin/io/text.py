"""A CSV file's cells and numbers. DuckDB finds the delimiter and reads the numbers."""

from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
import numpy as np
import pandas as pd
import pyarrow

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-", ".")
SAMPLE = 200
_SNIFF = """
    select Delimiter, len(Columns) from sniff_csv(
        ?, header = false, quote = '"', escape = '"', comment = '', null_padding = true, strict_mode = false
    )"""
# A decimal comma swaps places with the point. Marks between thousands go only if they are well placed.
_NUMBERS = r"""
    with pointed as (select translate(cell, ?, '.,-   ') as cell from cells)
    select try_cast(
        if(regexp_full_match(cell, '[+-]?[1-9]\d?\d?([, '']\d{3})+(\.\d*)?'),
           translate(cell, ', ''', ''), cell)
        as double
    ) as number from pointed"""
_LOOK_ALIKES = "\N{MINUS SIGN}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"


def read_cells(path: Path, encoding: str) -> tuple[pd.DataFrame, str]:
    """Every cell below the header as stripped text, without empty rows and columns; and the delimiter."""
    try:
        with path.open(encoding=encoding) as file, TemporaryDirectory() as folder:
            sample = Path(folder, "sample.csv")
            sample.write_text("".join(islice(file, SAMPLE)), "utf-8")
            ((delimiter, width),) = duckdb.connect().execute(_SNIFF, [str(sample)]).fetchall()
        cells = pd.read_csv(
            path, sep=delimiter, encoding=encoding, names=range(width), dtype="string[pyarrow]",
            na_filter=False, skip_blank_lines=False, skipinitialspace=True,
        )  # fmt: skip
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{path} is not a CSV file in {encoding.removesuffix('-sig')}: save it as CSV UTF-8 or parquet, "
            "or name its encoding, such as encoding='cp1252' or encoding='utf-16'."
        ) from error
    except duckdb.Error as error:
        raise ValueError(f"{path} cannot be read as CSV. Is a quotation mark not closed?") from error
    except pd.errors.ParserError as error:
        raise ValueError(f"The rows of {path} do not match its header. {error}") from error
    cells = cells.apply(lambda column: column.str.strip()).set_axis(cells.index + 1)
    return _below_header(cells[(cells != "").any(axis=1)], path), delimiter


def _below_header(cells: pd.DataFrame, path: Path) -> pd.DataFrame:
    """The header is the first row that names the columns in use. Titles stand above it."""
    filled = (cells[:SAMPLE] != "").to_numpy(bool)
    in_use = filled[len(filled) // 2 :, 1:].sum(0) > len(filled) / 4
    fits = filled[:, 1:][:, in_use].all(1) & filled[:, 1:].any(1)
    if not fits.any():
        raise ValueError(f"{path} holds no table with a header, a time column and values.")
    first = int(np.argmax(fits & ~cells[0][:SAMPLE].str.startswith("# ").to_numpy(bool)))
    names = cells.iloc[first].tolist()
    # pandas writes each level of the names on a row, and then a row with only the name of the index.
    if first + 2 < len(cells) and not filled[first + 2, 1:].any() and cells.iat[first + 2, 0].isalpha():
        levels = cells.iloc[first : first + 2, 1:]
        varying = levels[levels.nunique(axis=1) > 1]
        names = [cells.iat[first + 2, 0], *(varying if len(varying) else levels[:1]).agg(" ".join)]
        first += 2
    df = cells[first + 1 :].set_axis(names, axis=1)
    df = df.loc[:, (df != "").any().to_numpy(bool) | (df.columns != "")]
    if df.empty:
        raise ValueError(f"{path} has no rows of data.")
    if "" in df.columns[1:]:
        row = (df.loc[:, df.columns == ""].iloc[:, -1] != "").idxmax()
        raise ValueError(f"The rows of {path} do not match its header: row {row} has a value with no name.")
    if df.columns.has_duplicates:
        raise ValueError(f"{path} has two columns named {df.columns[df.columns.duplicated()][0]!r}.")
    return df.copy()


def with_numbers(
    text: pd.DataFrame, decimal: str | None, comma_is_likely: bool
) -> dict[str, np.ndarray | pd.Series]:
    """Columns of mostly numbers as floats, under one decimal mark for all; the others as text."""
    if text.empty:
        return {}
    cells = pd.concat([_without_sign(column) for _, column in text.items()])

    def shaped(values: pd.Series | np.ndarray, kind: type = bool) -> np.ndarray:
        return np.asarray(values, kind).reshape(-1, len(text))

    def cell(where: np.ndarray) -> str:
        row, column = np.argwhere(where.T)[0]
        return f"Row {text.index[row]} of column {text.columns[column]!r} has {text.iat[row, column]!r}"

    missing = shaped(cells.str.lower().isin(MISSING))
    has_comma = shaped(cells.str.contains(",", regex=False))
    marks = decimal or (".," if comma_is_likely or has_comma.any() else ".")
    readings = {mark: shaped(_numbers(cells, mark), float) for mark in marks}
    is_number = ~np.isnan(np.stack([*readings.values()])).all(0)
    numeric = 2 * is_number.sum(1, keepdims=True) >= (~missing).sum(1, keepdims=True)
    unread = {mark: np.isnan(values) & ~missing & numeric for mark, values in readings.items()}
    mark = min(readings, key=lambda mark: unread[mark].sum())
    if unread[mark].any():
        raise ValueError(f"{cell(unread[mark])}, which is not a number with the decimal mark {mark!r}.")
    if len(marks) == 2 and not unread[","].any():  # between commas, 1.234 is what it seems, but 1,234 is not
        differ = numeric & ~missing & (readings[mark] != readings[","]) & (has_comma | comma_is_likely)
        if differ.any():
            raise ValueError(
                f"{cell(differ)}, in which the mark may set off decimals or thousands: pass decimal='.' or "
                "decimal=','"
            )
    return {
        name: readings[mark][place] if numeric[place] else text[name].astype(object).mask(missing[place])
        for place, name in enumerate(text.columns)
    }


def _without_sign(column: pd.Series) -> pd.Series:
    """Without a currency or percent sign that all of its values have."""
    for sign in set("$€£¥₹%") & set("".join(column[:SAMPLE])):
        if (column.str.contains(sign, regex=False) | column.str.lower().isin(MISSING)).all():
            return column.str.replace(sign, "", regex=False).str.strip()
    return column


def _numbers(cells: pd.Series, decimal: str) -> np.ndarray:
    """NaN where a cell is not a number with this decimal mark."""
    database = duckdb.connect().register("cells", pyarrow.table({"cell": cells}))
    marks = ".," if decimal == "." else ",."
    return np.ma.filled(database.execute(_NUMBERS, [marks + _LOOK_ALIKES]).fetchnumpy()["number"], np.nan)
