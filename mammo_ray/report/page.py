"""The report as files: one self-contained page, with each figure and table beside it."""

import base64
from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from mammo_ray.report import cohort, fits, performance
from mammo_ray.report.blocks import Block, Chapter, Figure, Notice, Section, Table, with_content
from mammo_ray.report.canvas import report_style
from mammo_ray.report.contents import RunContents
from mammo_ray.report.differences import differences
from mammo_ray.report.exports import table_csv, table_latex
from mammo_ray.report.finding import finding, leak_notice, phantom_notice
from mammo_ray.report.methods import methods
from mammo_ray.report.sharing import for_sharing
from mammo_ray.report.side_by_side import side_by_side
from mammo_ray.studies.checkpoints import UNKNOWN_PATIENTS

PAGE = "report.html"


def render_report(runs: Sequence[RunContents], share: bool = False) -> dict[str, bytes]:
    """The report's files by relative path. With `share`, none holds a patient's picture, an id or a path."""
    if share:
        runs = [for_sharing(run) for run in runs]
    with report_style():
        if len(runs) == 1:
            chapters = [_chapter(runs[0], runs[0].study.name if runs[0].study else runs[0].name)]
        else:
            overview = Chapter(f"{len(runs)} runs side by side", "", with_content(side_by_side(runs)))
            chapters = [
                overview,
                *(_chapter(run, run.name, f"run-{n}-") for n, run in enumerate(runs, start=1)),
            ]
    return {PAGE: _html(chapters, share).encode(), **_loose_files(chapters)}


def _chapter(run: RunContents, title: str, prefix: str = "") -> Chapter:
    results = run.results
    problems = [f"{name}: {problem}" for name, arm in results["arms"].items() for problem in arm["problems"]]
    opening: list[Block] = [
        phantom_notice([run]),
        Notice(
            "Read this first",
            [*run.notes, *({UNKNOWN_PATIENTS} & {*(run.record.notes if run.record else ())})],
        ),
        cohort.audit_notice(run),
        finding(results),
        performance.arms_table(results),
        leak_notice(results),
        Notice("Problems", problems),
        Notice("Fits that did not finish", run.record.missing if run.record else []),
    ]
    sections = {
        "ROC curves": performance.roc(results),
        "Differences": differences(results),
        "Results in detail": performance.further_metrics(results),
        "External test": performance.external(results),
        "Learning curves": fits.learning_curves(run),
        "Confusion matrices": performance.confusion(results),
        "Calibration": performance.calibration(results),
        "Subgroups": performance.subgroups(results),
        "Worst misses": fits.worst_misses(run),
        "Training times": fits.training_times(run),
        "Cohort": cohort.cohort(run),
        "Split audit": cohort.split_audit(run),
        "Methods": methods(run),
    }
    filled = [Section(name, shown) for name, blocks in sections.items() if (shown := with_content(blocks))]
    return Chapter(title, run.study.description if run.study else "", with_content(opening), filled, prefix)


def _html(chapters: list[Chapter], share: bool) -> str:
    environment = Environment(
        loader=PackageLoader("mammo_ray.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    return environment.get_template("page.html.jinja").render(chapters=chapters, share=share)


def _loose_files(chapters: list[Chapter]) -> dict[str, bytes]:
    files = {}
    for chapter in chapters:
        for block in [*chapter.opening, *(block for section in chapter.sections for block in section.blocks)]:
            if isinstance(block, Table):
                files[f"tables/{chapter.prefix}{block.name}.csv"] = table_csv(block)
                files[f"tables/{chapter.prefix}{block.name}.tex"] = table_latex(block)
            elif isinstance(block, Figure):
                files |= {f"figures/{chapter.prefix}{name}.svg": svg for name, svg in block.panels.items()}
    return files
