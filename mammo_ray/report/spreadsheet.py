"""CSV that a spreadsheet opens as data."""

from typing import Any

import pandas as pd

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def csv_bytes(frame: pd.DataFrame) -> bytes:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe. Numbers are left alone."""
    inert = frame.astype(object).apply(lambda column: pd.Series(map(_inert, column), column.index, object))
    return inert.rename(columns=_inert).to_csv(index=False, lineterminator="\r\n").encode()


def _inert(value: Any) -> Any:
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value
