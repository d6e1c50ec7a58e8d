"""The report as files."""

from collections.abc import Sequence
from html import escape

from mammo_ray.report.contents import RunContents
from mammo_ray.report.wording import with_interval

PAGE = "report.html"


def render_report(runs: Sequence[RunContents], share: bool = False) -> dict[str, bytes]:
    lines = [
        f"<p>{escape(name)}: AUC {with_interval(arm['auc'])}</p>"
        for run in runs
        for name, arm in run.results["arms"].items()
    ]
    return {"report.html": f"<!doctype html><title>Report</title>{''.join(lines)}".encode()}
