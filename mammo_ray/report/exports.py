"""A table as CSV, with full-precision numbers, and as LaTeX, with the figures as they are read."""

import re
import textwrap

import pandas as pd

from mammo_ray.report.blocks import Cell, Number, Table
from mammo_ray.report.spreadsheet import csv_bytes

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "≤": r"$\leq$",
        "|": r"\textbar{}",
        # At the start of a row these would be read as arguments of the line break before it.
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
    }
)


def table_csv(table: Table) -> bytes:
    headings, columns = [], []
    for heading, cells in zip(table.headings, zip(*table.rows, strict=True), strict=True):
        values = [cell.values if isinstance(cell, Number) else {"": cell} for cell in cells]
        for suffix in dict.fromkeys(suffix for value in values for suffix in value):
            headings.append(heading + suffix)
            columns.append([value.get(suffix) for value in values])
    return csv_bytes(pd.DataFrame(list(zip(*columns, strict=True)), columns=headings, dtype=object))


def table_latex(table: Table) -> bytes:
    """A `table` float that needs booktabs and graphicx. It shrinks if it is wider than the line."""
    lines = [
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{_escaped(table.caption)}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{''.join('r' if numeric else 'l' for numeric in table.numeric)}}}",
        r"\toprule",
        " & ".join(map(_heading, table.headings, table.numeric)) + r" \\",
        r"\midrule",
        *(" & ".join(map(_cell, row)) + r" \\" for row in table.rows),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "".join(f"{line}\n" for line in lines).encode()


def _heading(text: str, numeric: bool) -> str:
    """Broken into short lines, so that the figures set the table's width."""
    lines = r" \\ ".join(map(_escaped, textwrap.wrap(text, 12)))
    return rf"\shortstack[{'r' if numeric else 'l'}]{{{lines}}}"


def _cell(cell: Cell) -> str:
    if isinstance(cell, str):
        return _escaped(cell)
    if cell.interval:
        return rf"\shortstack[r]{{{_escaped(cell.text)} \\ \scriptsize {_escaped(cell.interval)}}}"
    return _escaped(cell.text)


def _escaped(text: str) -> str:
    return re.sub(r"[\x00-\x20\x7f]+", " ", text).translate(_LATEX)
