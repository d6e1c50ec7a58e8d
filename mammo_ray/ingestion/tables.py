"""Tables as people save them: CSV with any usual separator, or Excel's first sheet. Every cell is text."""

import csv
import io
import math
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

from mammo_ray.errors import UserError
from mammo_ray.ingestion.problems import Problem, RowError, refusal
from mammo_ray.storage import Location

if TYPE_CHECKING:
    import pandas as pd

MAX_ROWS = 200_000
MAX_BYTES = 100 * 10**6
SUFFIXES = (".csv", ".tsv", ".xlsx", ".xls")

_MAX_UNPACKED_BYTES = 300 * 10**6
_MAX_CELLS = 20 * 10**6
_HEADER_WITHIN = 50
_ZIP, _OLD_EXCEL = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_COMMA_NUMBER = re.compile(r"[-+]?\d+,\d+")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_FORMULA_START = ("=", "+", "-", "@", "\t", "\r", "\n")
_NOT_GIVEN = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-"}


@dataclass(frozen=True)
class Row:
    where: str
    cells: dict[str, str]
    decimal_comma: bool = False

    def __getitem__(self, column: str) -> str:
        return self.cells.get(column, "")

    def given(self, column: str) -> str:
        """The cell, or nothing where it holds a spreadsheet's or R's mark for a missing value."""
        return "" if self[column].lower() in _NOT_GIVEN else self[column]

    def patient(self, column: str = "patient_id") -> str:
        """As `given`, but NA may be someone's initials. Taking it as one patient cannot leak."""
        return self[column] if self[column].lower() == "na" else self.given(column)

    def number(self, column: str) -> float | None:
        text = self.given(column)
        if not text:
            return None
        if _GROUPED.fullmatch(text) and ("," in text) != self.decimal_comma:
            rule = f"`{column}` may be a decimal or thousands. Write it without a thousands separator."
            raise RowError(rule, text)
        try:
            number = float(text.replace(",", "."))
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise RowError(f"`{column}` must be a number.", text)
        return number

    def text(self, column: str) -> str:
        """The cell, spelt the same whichever decimal mark the table was saved with."""
        text = self[column]
        return text.replace(",", ".") if self.decimal_comma and _COMMA_NUMBER.fullmatch(text) else text


def column_name(heading: str) -> str:
    return re.sub(r"[\s-]+", "_", heading.strip().lower())


def read_table(file: Location, *headers: Sequence[str], wanted: str = "") -> list[Row]:
    """The rows under the first line that has all the columns of one of `headers`.

    Rows are numbered as a spreadsheet shows them. Column names are in lower case, with `_` for spaces.
    """
    return parse_table(_read(file), file, *headers, wanted=wanted)


def frame_rows(frame: "pd.DataFrame", *headers: Sequence[str]) -> list[Row]:
    return parse_table(frame.to_csv(index=False).encode(), "The DataFrame", *headers)


def parse_table(data: bytes, file: object, *headers: Sequence[str], wanted: str = "") -> list[Row]:
    """`file` names the table in messages."""
    if data.startswith((_ZIP, _OLD_EXCEL)):
        readings: Iterable[Iterator[list[str]]] = [_sheet(file, data)]
    else:
        text = _decode(file, data)
        readings = (_records(file, text, separator) for separator in ",;\t|")
    widest: list[str] = []
    for records in readings:
        for number, record in enumerate(islice(records, _HEADER_WITHIN), 1):
            names = [column_name(cell) for cell in record]
            if any(set(header) <= set(names) for header in headers):
                return _rows(file, names, enumerate(records, number + 1))
            widest = max(widest, [name for name in names if name], key=len)
    wanted = wanted or ", ".join(headers[0])
    found = ", ".join(widest)[:300] or "nothing"
    raise UserError(
        f"{file} needs a header row with the columns {wanted}. It has {found}. Add or rename them."
    )


def _decode(file: object, data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{file} is not UTF-8 text (line {line}). Save it as CSV UTF-8 or Excel.") from error


def inert(text: str) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe, which `read_table` removes."""
    is_formula = text.lstrip(" ").startswith(_FORMULA_START) and not re.fullmatch(r"-\d+\.?\d*", text)
    return f"'{text}" if is_formula else text


def csv_bytes(rows: Sequence[Mapping[str, str]]) -> bytes:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerow(map(inert, columns))
    writer.writerows([inert(row.get(name, "")) for name in columns] for row in rows)
    return output.getvalue().encode("utf-8-sig")


def _read(file: Location) -> bytes:
    try:
        if file.size() > MAX_BYTES:
            raise _too_large(file)
        return file.read_bytes()
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise UserError(f"{file} is not a file that you can read. Give a CSV or Excel table.") from error


def _too_large(file: object) -> UserError:
    return UserError(
        f"{file} is past the limit of {MAX_ROWS:,} rows or {MAX_BYTES // 10**6} MB for a table. "
        "Divide it by patient, and give a study the parts under one name."
    )


def _records(file: object, text: str, separator: str) -> Iterator[list[str]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        for record in reader:
            # An unclosed quote takes in the rows below it, which would then be lost without a word.
            if any(
                cell.count(separator) > 1 and "\n" in cell and cell in text[-len(cell) :] for cell in record
            ):
                raise csv.Error("a quote is never closed")
            yield record
    except csv.Error as error:
        raise UserError(f"{file} is not CSV near line {reader.line_num} ({error}). Save it again.") from error


def _sheet(file: object, data: bytes) -> Iterator[list[str]]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        if data.startswith(_ZIP):
            parts = zipfile.ZipFile(io.BytesIO(data)).infolist()
            if sum(part.file_size for part in parts) > _MAX_UNPACKED_BYTES:
                raise _too_large(file)
        sheet = CalamineWorkbook.from_filelike(io.BytesIO(data)).get_sheet_by_index(
            0, load_merged_cells=False
        )
    except (CalamineError, zipfile.BadZipFile) as error:
        raise UserError(f"{file} cannot be read as a workbook ({error}). Save it again.") from error
    if sheet.total_height > MAX_ROWS + _HEADER_WITHIN or sheet.total_height * sheet.total_width > _MAX_CELLS:
        raise _too_large(file)
    return ([str(cell) for cell in record] for record in sheet.to_python(skip_empty_area=False))


def _rows(file: object, names: list[str], records: Iterable[tuple[int, list[str]]]) -> list[Row]:
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise UserError(f"{file} has more than one column called {', '.join(twice)}. Rename or remove one.")
    width = max(index for index, name in enumerate(names, 1) if name)
    numbered, problems = [], []
    for number, record in records:
        cells = [_clean(cell) for cell in record]
        if any(cells[len(names) :]):
            rule = "the row has more cells than the header. Put quotes around cells that hold the separator."
            problems.append(Problem(f"row {number}", rule))
        elif any(cells) and [column_name(cell) for cell in cells[:width]] != names[:width]:
            cells += [""] * (width - len(cells))
            numbered.append((number, {name: cell for name, cell in zip(names, cells, strict=False) if name}))
        if len(numbered) + len(problems) > MAX_ROWS:
            raise _too_large(file)
    if problems:
        raise refusal(file, problems)
    if not numbered:
        raise UserError(f"{file} has a header and no rows. Add a row for each image or lesion.")
    decimal_comma = _has_decimal_commas(cell for _, cells in numbered for cell in cells.values())
    return [Row(f"row {number}", cells, decimal_comma) for number, cells in numbered]


def _has_decimal_commas(cells: Iterable[str]) -> bool:
    """By a vote of the numbers that can be read only one way."""
    marks = [cell for cell in cells if re.fullmatch(r"-?\d+[.,]\d+", cell) and not _GROUPED.fullmatch(cell)]
    return 2 * sum("," in cell for cell in marks) > len(marks)


def _clean(cell: str) -> str:
    cell = cell.strip()
    if cell.startswith("'") and cell[1:].startswith(_FORMULA_START):
        return cell[1:]
    # Spreadsheets and pandas turn the id 22678622 into 22678622.0.
    return cell[:-2] if cell.endswith((".0", ",0")) and cell[:-2].lstrip("-").isdigit() else cell
