"""CSV that a spreadsheet opens as data."""

from typing import Any

import pandas as pd

from mammo_ray.ingestion.tables import inert


def csv_bytes(frame: pd.DataFrame) -> bytes:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe. Numbers are left alone."""
    safe = frame.astype(object).apply(lambda column: pd.Series(map(_cell, column), column.index, object))
    return safe.rename(columns=_cell).to_csv(index=False, lineterminator="\r\n").encode()


def _cell(value: Any) -> Any:
    return inert(value) if isinstance(value, str) else value
