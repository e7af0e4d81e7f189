"""A table's columns of numbers and of ids. Where a file was misread, the error names the cure."""

import re
import unicodedata
import warnings
from collections.abc import Hashable
from typing import Any

import numpy as np

from jplg.extras import require

_SKIP_TITLE = " If a title stands above the header, skip its lines with pandas.read_csv(..., skiprows=)."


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
    cure = misread(table, name) or ""
    raise ValueError(f"table has no column {name!r}; its columns are {list(table.columns)}.{cure}")


def default_channels(table: Any, names: list[Hashable]) -> tuple[Hashable, ...]:
    """The columns that have no other role, less the row numbers and empty columns that saving adds."""
    channels = []
    for name in names:
        column = get_column(table, name)
        if re.fullmatch(r"Unnamed: \d+(\.\d+)?", str(name)):
            if column.isna().all() or (column.dtype.kind in "iu" and str(name).startswith("Unnamed: 0")):
                continue
            read_numbers(table, name)  # Text under no header mostly means a title, which the error names.
            raise ValueError(
                f"Column {name!r} has no header, so it may not be a channel. If it is a saved index, read "
                "the file with index_col=0; otherwise name the channels with y=."
            )
        channels.append(name)
    return tuple(channels)


def check_split(table: Any) -> None:
    """Refuse a file of semicolons that was split at its decimal commas: its last digits look like data."""
    if table.shape[1] == 1 and (separator := _separator(table)) and separator in str(table.index[0]):
        raise ValueError(f"table has the single column {table.columns[0]!r}.{misread(table)}")


def read_numbers(table: Any, name: Hashable) -> np.ndarray:
    """A column as floats, with NaN for every kind of missing value."""
    pd = require("pandas", "frames")
    column = get_column(table, name)
    if column.dtype.kind in "mMc":
        raise ValueError(f"Column {name!r} must hold real numbers, but its type is {column.dtype}.")
    numeric = column if column.dtype.kind in "biuf" else pd.to_numeric(column.astype(object), errors="coerce")
    values = numeric.to_numpy(float, na_value=np.nan)
    wrong = np.isinf(values) | (numeric.isna() & column.notna()).to_numpy()
    if wrong.any():
        row = wrong.argmax()
        value = column.to_numpy(object)[row]
        cure = _cure(str(value).strip(), name)
        if wrong[0] and str(name).startswith("Unnamed: ") and not wrong[1:].any():
            cure = _SKIP_TITLE
        elif numeric.isna().all() and not column.astype(str).str.contains(r"\d").any():
            cure = " It holds only text. Choose the columns of readings with y=, or name this one as id=."
        raise ValueError(
            f"Column {name!r} must hold finite numbers, but row {column.index[row]} has {value!r}."
            f"{misread(table) or cure}"
        )
    return values


def read_ids(table: Any, keys: tuple[Hashable, ...]) -> tuple[np.ndarray, Any]:
    """Each row's place among the sorted ids, and those ids."""
    pd = require("pandas", "frames")
    if not keys:
        return np.zeros(len(table), int), None
    columns = [get_column(table, key) for key in keys]
    for column in columns:
        if column.isna().any():
            raise ValueError(
                f"Column {column.name!r} has no id in row {column.index[column.isna()][0]}. Drop that row "
                "if it holds units or a total. If an id is written only on its first row, use ffill(); if "
                "it is 'NA', read the file with keep_default_na=False."
            )
        if column.dtype.kind in "OU":
            _check_spellings(column)
    labels = pd.MultiIndex.from_arrays(columns) if len(keys) > 1 else pd.Index(columns[0])
    series, ids = labels.factorize(sort=True)
    return series, ids.set_names(list(keys))


def _check_spellings(column: Any) -> None:
    """Stray spaces are always a slip. Capitals may be meant, as in generated keys, so they only warn."""
    spellings: dict[str, list[Any]] = {}
    for label in column.unique():
        spellings.setdefault(_visible(label).casefold().rstrip("."), []).append(label)
    for alike in spellings.values():
        if len(alike) > 1:
            message = (
                f"Column {column.name!r} has the ids {alike}, which differ only in spelling and "
                "would be separate series. If they are one, replace one by the other, or use "
                "column.astype(str).str.normalize('NFKC').str.strip().str.lower()."
            )
            if len(set(map(_visible, alike))) < len(alike):
                raise ValueError(message)
            warnings.warn(message, stacklevel=4)
            return


def _visible(label: Any) -> str:
    """The text as it looks: one form for each letter, and no stray spaces or control characters."""
    text = " ".join(unicodedata.normalize("NFKC", str(label)).split())
    return "".join(filter(str.isprintable, text))


def _separator(table: Any) -> str | None:
    return next((mark for mark in ";\t|" if mark in str(table.columns[0])), None)


def misread(table: Any, wanted: Hashable | None = None) -> str | None:
    """The `read_csv` argument that the header points to, if any."""
    if not len(table.columns):
        return None
    headers = [str(name) for name in table.columns]
    if len(headers) == 1 and (separator := _separator(table)):
        decimal = ", and decimal=',' if it has decimal commas" * (separator == ";")
        return f" Read the file with pandas.read_csv(..., sep={separator!r}){decimal}."
    if wanted is not None and f" {wanted}" in headers:
        return " Read the file with pandas.read_csv(..., skipinitialspace=True)."
    if wanted is not None and (alike := [h for h in headers if _plain(h) == _plain(wanted)]):
        return f" {alike[0]!r} differs only in spaces, quotes, capitals or type; use that name, or rename it."
    top = [
        [*np.ravel(label), *row]
        for label, row in zip(table.index[:20], table[:20].to_numpy(object), strict=True)
    ]
    below = wanted is not None and any(_plain(cell) == _plain(wanted) for row in top for cell in row)
    untitled = len(headers) > 1 and all(header.startswith("Unnamed: ") for header in headers[1:])
    if below or untitled or (len(headers) == 1 and table.index.nlevels > 1 and not any(table.index.names)):
        return _SKIP_TITLE
    if all(re.match(r"-?\d", header) for header in headers[-1:]):
        return " If the file has no header, read it with pandas.read_csv(..., header=None, names=[...])."
    return None


def _cure(text: str, name: Hashable) -> str:
    if re.fullmatch(r"[-+]?\d{1,3}(,\d{3})+(\.\d+)?", text):
        return (
            " Read the file with pandas.read_csv(..., thousands=','), or decimal=',' if that is a fraction."
        )
    if re.fullmatch(r"[-+]?[\d.]*,\d+([eE][-+]?\d+)?", text):
        thousands = ", thousands='.'" * ("." in text)
        return f" Read the file with pandas.read_csv(..., decimal=','{thousands})."
    if _plain(text) == _plain(name):
        return " The header is repeated there; drop that row."
    if re.search(r"\d", text) and not text.startswith("#"):
        return (
            " Write plain numbers, without units, brackets or special signs, or choose other columns with y=."
        )
    return (
        f" If that marks a missing reading, use pandas.read_csv(..., na_values=[{text!r}]); if the row holds "
        "units, skiprows=[1]. Or choose the columns with y=."
    )


def _plain(name: Any) -> str:
    return re.sub(r"[\W_]", "", str(name)).casefold()
