"""The figures' shared look, and their way to SVG. Sizes are in inches, at the width of a printed page."""

import io
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure

WIDTH = 7.2
INK, MUTED, FAINT = "#1c2530", "#5d6875", "#d5dae0"
# Okabe and Ito's colours. Dashes and markers repeat the distinction for print.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7")
_DASHES = ("-", (0, (4, 1.5)), (0, (5, 1.2, 1, 1.2)), (0, (1, 1.2)))
_MARKERS = "osD^"
MOST_OVERLAID = len(_COLOURS)

_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "mammo-ray",
    "text.parse_math": False,
    "font.sans-serif": ["Arial", "Liberation Sans", "Helvetica", "DejaVu Sans"],
    "font.size": 8,
    "text.color": INK,
    "axes.labelcolor": INK,
    "axes.edgecolor": MUTED,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 8,
    "axes.titleweight": "bold",
    "axes.titley": 1.0,
    "axes.formatter.useoffset": False,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "xtick.major.size": 2.5,
    "ytick.major.size": 2.5,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    "lines.markersize": 4,
}


@contextmanager
def report_style() -> Iterator[None]:
    """Draw within this. It sets aside the user's matplotlibrc, which could turn text over to LaTeX."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        # Text stays text in the SVG, so the reader's own fonts supply these glyphs.
        warnings.filterwarnings("ignore", message="Glyph .* missing from")
        yield


def series_style(index: int) -> dict[str, Any]:
    return {"color": _COLOURS[index], "linestyle": _DASHES[index]}


def series_marker(index: int) -> str:
    return _MARKERS[index]


def fitted(text: str, width: int, lines: int = 1) -> str:
    """Text cut to a box of characters, without the control characters that XML forbids."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    wrapped = textwrap.wrap(printable, width, break_on_hyphens=False)
    if len(wrapped) > lines:
        wrapped[lines - 1 :] = [" ".join(wrapped[lines - 1 :])[: width - 1] + "…"]
    return "\n".join(wrapped)


class Canvas:
    """A figure laid out by hand from its top left corner; automatic layout would triple the drawing time."""

    def __init__(self, height: float) -> None:
        self.figure = Figure(figsize=(WIDTH, height))
        self._height = height

    def axes(self, left: float, top: float, width: float, height: float) -> Axes:
        bottom = 1 - (top + height) / self._height
        axes = self.figure.add_axes((left / WIDTH, bottom, width / WIDTH, height / self._height))
        axes.xaxis.set_label_coords(0.5, -0.23 / height)
        axes.yaxis.set_label_coords(-0.33 / width, 0.5)
        return axes

    def text(self, left: float, top: float, text: str, **style: Any) -> None:
        self.figure.text(left / WIDTH, 1 - top / self._height, text, va="center", **style)

    def svg(self) -> bytes:
        buffer = io.BytesIO()
        FigureCanvasSVG(self.figure).print_svg(buffer, metadata={"Date": None, "Creator": None})
        return buffer.getvalue()
