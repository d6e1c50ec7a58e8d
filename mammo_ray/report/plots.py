"""The report's figures, each as an SVG file. Call these within `canvas.report_style`."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from mammo_ray.report.blocks import count
from mammo_ray.report.canvas import (
    FAINT,
    INK,
    MOST_OVERLAID,
    MUTED,
    WIDTH,
    Canvas,
    fitted,
    series_marker,
    series_style,
)
from mammo_ray.report.wording import with_interval
from mammo_ray.studies.records import FitRecord

_ON_WHITE = {"facecolor": "white", "linewidth": 0, "pad": 1}

Series = tuple[str, str, Any]
"""A name, a line of detail, and what to draw."""
ForestRow = tuple[str, Sequence[dict[str, Any] | None] | None]
"""A label and a figure for each column; a row without figures is a heading."""


def roc_curves(series: Sequence[Series], reference: Series | None = None) -> bytes:
    def draw(axes: Axes, curve: dict[str, list[float]], index: int) -> Line2D:
        style = series_style(index)
        rates = curve["false_positive_rate"]
        axes.fill_between(rates, curve["low"], curve["high"], color=style["color"], alpha=0.15, linewidth=0)
        return axes.plot([0, *rates], [0, *curve["mean"]], clip_on=False, **style)[0]

    def draw_reference(axes: Axes, curve: dict[str, list[float]]) -> Line2D:
        line = [0, *curve["false_positive_rate"]], [0, *curve["mean"]]
        return axes.plot(*line, color=INK, linewidth=0.7, marker="x", markevery=(6, 10))[0]

    backdrop = (reference, draw_reference) if reference else None
    return _unit_squares(series, draw, "1 - specificity", "Sensitivity", backdrop)


def reliability_curves(series: Sequence[Series]) -> bytes:
    def draw(axes: Axes, bins: list[dict[str, float]], index: int) -> Line2D:
        scores, rates, cases = (np.array([b[key] for b in bins]) for key in ("score", "malignant", "cases"))
        style, marker = series_style(index), series_marker(index)
        axes.plot(scores, rates, linewidth=1, **style)
        sizes = 4 + 110 * cases / cases.sum()
        axes.scatter(scores, rates, s=sizes, marker=marker, color=style["color"], clip_on=False, zorder=3)
        return Line2D([], [], marker=marker, **style)

    return _unit_squares(series, draw, "Mean score", "Share malignant")


def _unit_squares(
    series: Sequence[Series],
    draw: Callable[[Axes, Any, int], Line2D],
    x_label: str,
    y_label: str,
    backdrop: tuple[Series, Callable[[Axes, Any], Line2D]] | None = None,
) -> bytes:
    """A few curves share one square, with a legend. More get a square each."""
    overlaid = len(series) <= MOST_OVERLAID
    groups = [series] if overlaid else [[one] for one in series]
    side, left, top = (3.0, 1.1, 0.1) if overlaid else (1.8, 0.5, 0.48)
    pitch = top + side + 0.45
    canvas = Canvas(pitch * math.ceil(len(groups) / 3))
    for index, group in enumerate(groups):
        x, y = left + index % 3 * 2.38, top + index // 3 * pitch
        axes = canvas.axes(x, y, side, side)
        axes.plot([0, 1], [0, 1], color=FAINT, linewidth=0.9)
        ticks = np.linspace(0, 1, 6 if overlaid else 3)
        axes.set(xlim=(0, 1), ylim=(0, 1), xticks=ticks, yticks=ticks, xlabel=x_label, ylabel=y_label)
        keys = [(draw(axes, data, index), name, detail) for index, (name, detail, data) in enumerate(group)]
        if backdrop:
            (name, detail, data), draw_backdrop = backdrop
            keys.append((draw_backdrop(axes, data), name, detail))
        if overlaid:
            labels = [f"{fitted(name, 38, 2)}\n{detail}" for _, name, detail in keys]
            handles = [handle for handle, _, _ in keys]
            axes.legend(handles, labels, loc="center left", bbox_to_anchor=(1.06, 0.5), labelspacing=1.2)
        else:
            canvas.text(x, y - 0.3, fitted(group[0][0], 32, 2), weight="bold")
            canvas.text(x, y - 0.11, group[0][1], color=MUTED)
    return canvas.svg()


def forest(
    rows: Sequence[ForestRow], titles: Sequence[str], x_label: str, null: float, limits: tuple[float, float]
) -> bytes:
    """Intervals against a line at `null`, in a column for each title. A lone column also prints them."""
    labels = [fitted(label, 44, 2) for label, _ in rows]
    step = 0.31 if any("\n" in label for label in labels) else 0.21
    top, height = 0.35 if any(titles) else 0.08, step * len(rows)
    left = 0.3 + 0.058 * max(len(line) for label in labels for line in label.split("\n"))
    pitch = (WIDTH - left - (1.45 if len(titles) == 1 else 0)) / len(titles)
    canvas = Canvas(top + height + 0.45)
    middles = top + step * (np.arange(len(rows)) + 0.5)
    for middle, label, (_, figures) in zip(middles, labels, rows, strict=True):
        heading = figures is None
        canvas.text(0.02 if heading else 0.1, middle, label, weight="bold" if heading else "normal")
    for column, title in enumerate(titles):
        x, width = left + column * pitch, pitch - 0.25
        axes = canvas.axes(x, top, width, height)
        axes.set(xlim=limits, ylim=(len(rows) - 0.5, -0.5), yticks=[], xlabel=x_label)
        axes.xaxis.set_major_locator(MaxNLocator(5 if width > 2 else 3, steps=[1, 2, 5, 10]))
        axes.spines["left"].set_visible(False)
        axes.axvline(null, color=MUTED, linewidth=0.7, linestyle=(0, (3, 2)))
        canvas.text(x + width / 2, top / 2, fitted(title, int(pitch * 15), 2), weight="bold", ha="center")
        cells = {row: figures[column] for row, (_, figures) in enumerate(rows) if figures}
        known = {row: cell for row, cell in cells.items() if cell and cell["low"] is not None}
        low, mean, high = ([cell[key] for cell in known.values()] for key in ("low", "mean", "high"))
        colour = series_style(0)["color"]
        axes.hlines(list(cells), *limits, color=FAINT, linewidth=0.4, zorder=0)
        axes.hlines(list(known), low, high, color=colour, linewidth=1.5)
        axes.plot(mean, list(known), "o", color=colour, clip_on=False)
        for row in sorted(cells.keys() - known.keys()):
            canvas.text(x + width, middles[row], "no figure", color=MUTED, size=7, ha="right", bbox=_ON_WHITE)
        if len(titles) == 1:
            for row, cell in known.items():
                canvas.text(WIDTH - 0.02, middles[row], with_interval(cell, signed=null == 0), ha="right")
    return canvas.svg()


def learning_curves(title: str, fits: Sequence[FitRecord]) -> bytes:
    """A line for each fit. A dot marks the epoch whose weights were kept."""
    canvas = Canvas(1.85)
    canvas.text(0.02, 0.1, fitted(title, 80), weight="bold")
    roles = {"train": series_style(1), "validation": series_style(0)}
    last_epoch = max(fit.history[-1].epoch for fit in fits)
    for index, (measure, label) in enumerate({"loss": "Loss", "accuracy": "Accuracy", "auc": "AUC"}.items()):
        lines = [
            (
                style,
                fit,
                np.array([getattr(epoch, f"{role}_{measure}", None) for epoch in fit.history], float),
            )
            for role, style in roles.items()
            for fit in fits
        ]
        lines = [line for line in lines if np.isfinite(line[2]).any()]
        if not lines:
            continue
        axes = canvas.axes(0.55 + index * 2.38, 0.3, 1.8, 1.12)
        for style, fit, values in lines:
            epochs = [epoch.epoch for epoch in fit.history]
            kept = [index for index, epoch in enumerate(epochs) if epoch == fit.kept_epoch]
            axes.plot(epochs, values, linewidth=0.8, marker="o", markersize=2.5, markevery=kept, **style)
        axes.set(xlabel="Epoch", ylabel=label, xlim=(0.5, last_epoch * 1.02 + 0.5))
        axes.yaxis.set_label_coords(-0.22, 0.5)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    handles = [Line2D([], [], linewidth=1, **style) for style in roles.values()]
    canvas.figure.legend(handles, ["Training", "Validation"], loc="upper right", ncols=2, borderaxespad=0)
    return canvas.svg()


def confusion_matrices(title: str, matrices: Mapping[str, Mapping[str, float]]) -> bytes:
    """Rows are the truth and columns the call; the shade is the share of the row."""
    across, cell, pitch = 6, 0.46, 1.1
    height = 0.2 + 1.12 * math.ceil(len(matrices) / across)
    canvas = Canvas(height)
    canvas.text(0.02, 0.1, fitted(title, 80), weight="bold")
    axes = canvas.axes(0, 0, WIDTH, height)
    axes.set(xlim=(0, WIDTH), ylim=(height, 0))
    axes.set_axis_off()
    layout = {"Benign": ("true_benign", "false_malignant"), "Malignant": ("false_benign", "true_malignant")}
    for index, (name, counts) in enumerate(matrices.items()):
        left, top = 0.72 + index % across * pitch, 0.42 + index // across * 1.12
        canvas.text(
            left + cell, top - 0.1, name, ha="center", weight="bold" if name == "Pooled" else "normal"
        )
        for row, (truth, outcomes) in enumerate(layout.items()):
            y = top + row * 0.32
            canvas.text(left + (row + 0.5) * cell, top + 0.73, truth[0], ha="center", color=MUTED, size=7)
            if index % across == 0:
                canvas.text(left - 0.06, y + 0.16, truth, ha="right", color=MUTED)
            for column, outcome in enumerate(outcomes):
                share = counts[outcome] / (sum(counts[each] for each in outcomes) or 1)
                shade = (series_style(0)["color"], 0.04 + 0.5 * share)
                x = left + column * cell
                axes.add_artist(Rectangle((x, y), cell, 0.32, facecolor=shade, edgecolor="white"))
                canvas.text(x + cell / 2, y + 0.17, count(counts[outcome]).text, ha="center")
    return canvas.svg()
