"""A table's columns of numbers and of ids, and the rows that cannot be used."""

import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jplg.extras import require

MISREAD = (
    "If the file was misread, give pandas.read_csv its layout, such as sep=';', decimal=',', thousands=',', "
    "na_values=['-'], skipinitialspace=True, header=None, or skiprows= for a title or a line of units."
)


class Faults:
    """Why each row of a table cannot be used. If `strict`, the first fault raises."""

    def __init__(self, count: int, strict: bool):
        self.strict, self.usable, self.messages = strict, np.ones(count, bool), list[str]()
        self.reasons = np.empty(0 if strict else count, object)

    def add(self, rows: Int[np.ndarray, " k"], reason: str, message: Callable[[int], str]) -> None:
        """`message` describes the fault of one row. A row keeps its first reason."""
        if len(rows := rows[self.usable[rows]]):
            self.messages.append(message(int(rows[0])))
            if self.strict:
                raise ValueError(self.messages[0])
            self.usable[rows], self.reasons[rows] = False, reason

    def where(self, wrong: Bool[np.ndarray, " rows"], reason: str, message: Callable[[int], str]) -> None:
        self.add(np.flatnonzero(wrong), reason, message)


def read_names(columns: Any, table: Any) -> tuple[Hashable, ...]:
    if columns is None:
        return ()
    single = np.ndim(columns) == 0 or (isinstance(columns, tuple) and columns in list(table.columns))
    return (columns,) if single else tuple(columns)


def get_column(table: Any, name: Hashable) -> Any:
    """A column, or a named level of the index."""
    matches = list(table.columns).count(name)
    if matches > 1:
        raise ValueError(f"table has {matches} columns named {name!r}; it must have one.")
    if matches:
        return table[name]
    if name in table.index.names:
        return table.index.get_level_values(name).to_series(index=table.index)
    raise ValueError(f"table has no column {name!r}; its columns are {list(table.columns)}. {MISREAD}")


def default_channels(table: Any, names: list[Hashable]) -> tuple[Hashable, ...]:
    """The columns that have no other role, less the row numbers and empty columns that saving adds."""
    channels = []
    for name in names:
        column = get_column(table, name)
        if re.fullmatch(r"Unnamed: \d+(\.\d+)?", str(name)):
            if column.isna().all() or (column.dtype.kind in "iu" and str(name).startswith("Unnamed: 0")):
                continue
            raise ValueError(
                f"Column {name!r} has no header, so it may not be a channel. If it is a saved index, read "
                "the file with index_col=0; below a title, with skiprows=. Or name the channels with y=."
            )
        channels.append(name)
    return tuple(channels)


def check_split(table: Any) -> None:
    """Refuse a file of semicolons that was split at its decimal commas: its last digits look like data."""
    header, label = str(table.columns[0]), str(table.index[0])
    if table.shape[1] == 1 and any(mark in header and mark in label for mark in ";\t|"):
        raise ValueError(f"table has the single column {header!r}. {MISREAD}")


def read_numbers(table: Any, name: Hashable, faults: Faults) -> Float[np.ndarray, " rows"]:
    """A column as floats, with NaN for every kind of missing value."""
    pd = require("pandas", "frames")
    column = get_column(table, name)
    if column.dtype.kind in "mMc":
        raise ValueError(f"Column {name!r} must hold real numbers, but its type is {column.dtype}.")
    numeric = column if column.dtype.kind in "biuf" else pd.to_numeric(column.astype(object), errors="coerce")
    values = numeric.to_numpy(float, na_value=np.nan)
    faults.where(
        np.isinf(values) | (np.isnan(values) & (numeric is not column and column.notna().to_numpy())),
        "not a finite number",
        lambda row: (
            f"Column {name!r} must hold finite numbers, but row {column.index[row]} has "
            f"{column.to_numpy(object)[row]!r}. Correct it, or choose columns with y= and id=. {MISREAD}"
        ),
    )
    return values


def read_ids(table: Any, keys: tuple[Hashable, ...], faults: Faults) -> tuple[Int[np.ndarray, " rows"], Any]:
    """Each row's place among the sorted ids, and those ids."""
    pd = require("pandas", "frames")
    if not keys:
        return np.zeros(len(table), int), None
    codes, levels = zip(*(_read_id_column(get_column(table, key), faults) for key in keys), strict=True)
    if len(keys) == 1:
        return codes[0], levels[0].set_names(list(keys))
    series = codes[0]
    for own, level in zip(codes[1:], levels[1:], strict=True):
        series = pd.factorize(series * (len(level) + 1) + own, sort=True)[0]
    rows = np.empty(series.max() + 1, int)
    rows[series] = np.arange(len(series))
    return series, pd.MultiIndex(levels, [own[rows] for own in codes], names=keys)


def _read_id_column(column: Any, faults: Faults) -> tuple[Int[np.ndarray, " rows"], Any]:
    codes, labels = column.factorize(sort=True)
    faults.where(
        codes < 0,
        "no id",
        lambda row: (
            f"Column {column.name!r} has no id in row {column.index[row]}. Drop that row if it holds units "
            "or a total. If an id is written only on its first row, use ffill(); if it is 'NA', read the "
            "file with keep_default_na=False."
        ),
    )
    if faults.strict and column.dtype.kind in "OU":
        check_spellings(column.name, labels.tolist())
    return codes, labels


def check_spellings(name: Hashable, labels: list[Any]) -> None:
    """Stray spaces are always a slip. Capitals may be meant, as in generated keys, so they only warn."""
    looks = visible(labels)
    for keys in (looks, [text.casefold().rstrip(".") for text in looks]):
        if len(set(keys)) < len(keys):
            twice = Counter(keys).most_common(1)[0][0]
            alike = [label for label, key in zip(labels, keys, strict=True) if key == twice]
            message = (
                f"Column {name!r} has the ids {alike}, which differ only in spelling and "
                "would be separate series. If they are one, replace one by the other, or use "
                "column.astype(str).str.normalize('NFKC').str.strip().str.lower()."
            )
            if keys is looks:
                raise ValueError(message)
            warnings.warn(message, stacklevel=5)


def visible(labels: list[Any]) -> list[str]:
    """Each text as it looks: one form for each letter, and no stray spaces or control characters."""
    texts = [" ".join(unicodedata.normalize("NFKC", str(label)).split()) for label in labels]
    return [text if text.isprintable() else "".join(filter(str.isprintable, text)) for text in texts]
