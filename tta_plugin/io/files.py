"""CSV and parquet files, to and from tables. A table then goes the way of any frame."""

import re
from collections.abc import Hashable
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import pyarrow

from ..data.columns import Columns, plain_name
from ..data.spellings import looks_like_date
from .text import read_cells, with_numbers

LARGEST_FILE = 4 * 2**30


def read_file(
    path: Path, columns: Columns, encoding: str = "utf-8-sig", decimal: str | None = None
) -> pd.DataFrame:
    """A CSV's ids and times stay text, and its rows are numbered as in the file."""
    if (size := path.stat().st_size) > LARGEST_FILE:
        raise ValueError(f"{path} has {size / 2**30:.1f} GB, but the limit is {LARGEST_FILE // 2**30} GB.")
    if _is_parquet(path):
        try:
            return pd.read_parquet(path)
        except pyarrow.ArrowException as error:
            raise ValueError(f"{path} is not a parquet file, or it is damaged.") from error
    df, delimiter = read_cells(path, encoding)
    times = columns.times_or_others_in(df)
    if looks_like_date(times[0]):
        raise ValueError(f"The file has no header: its first row already holds the time {times[0]!r}.")
    if "" in df and "" not in times and not df.pop("").str.isdigit().all():  # pandas writes row numbers so
        raise ValueError(f"A column of {path} has values but no name.")
    ids = columns.ids_in(df)
    for name in ids:
        df[name] = _as_ids(df[name], df[list(times)])
    values = [name for name in df.columns if name not in (*ids, *times)]
    return df.assign(**with_numbers(df[values], decimal, delimiter == ";")).rename(columns={"": "ds"})


def read_parents(path: Path, encoding: str) -> dict[Hashable, Hashable]:
    """A hierarchy, from a table of ids and their parents."""
    df = read_file(path, Columns()) if _is_parquet(path) else read_cells(path, encoding)[0]
    if df.shape[1] != 2 or df.iloc[:, 0].duplicated().any():
        raise ValueError(f"{path} must have two columns under a header: each id, once, and its parent.")
    return dict(df.itertuples(index=False))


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

    names = {name: df[name].map(text) for name in df.columns[: df.columns.get_loc("cutoff") - 1]}
    return df.assign(**names).rename(columns=text).to_csv(index=False)


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def _as_ids(text: pd.Series, times: pd.DataFrame) -> pd.Series:
    """Names that are nearly the same, and never share a time, are probably one series."""
    spellings = text.drop_duplicates()
    ids = text.map(dict(zip(spellings, spellings.astype(object).str.normalize("NFC"), strict=True)))
    names = ids[spellings.index].drop_duplicates()
    plain = names.map(plain_name)
    for _, alike in names[plain.duplicated(keep=False)].groupby(plain):
        if not times[ids.isin(alike)].duplicated().any():
            raise ValueError(
                f"Rows {alike.index[0]} and {alike.index[1]} name the series {alike.iloc[0]!a} and "
                f"{alike.iloc[1]!a}. If they are one, spell them alike; if not, give them distinct names."
            )
    return ids.mask(ids == "")
