"""Several runs in one table, as the papers set one dataset beside another."""

from collections.abc import Sequence
from itertools import combinations

from mammo_ray.evaluation.significance import holm, paired_t_test
from mammo_ray.report import plots
from mammo_ray.report.blocks import (
    Block,
    Cell,
    Figure,
    Finding,
    Table,
    Text,
    count,
    estimate,
    plain,
    probability,
)
from mammo_ray.report.contents import RunContents
from mammo_ray.report.finding import finding, leak_notice, phantom_notice
from mammo_ray.report.fits import stage_fits, training_seconds
from mammo_ray.report.performance import auc_limits
from mammo_ray.report.wording import METRIC_NAMES, arm_label, comparison_label, decimal, listed, quoted_arm

_METRICS = ("auc", "accuracy", "sensitivity", "specificity", "f1")


def side_by_side(runs: Sequence[RunContents]) -> list[Block]:
    by_arm: dict[str, list[tuple[RunContents, str]]] = {}
    for run in runs:
        for name in run.results["arms"]:
            by_arm.setdefault(arm_label(name, run.results), []).append((run, name))
    rows: list[list[Cell]] = []
    forest: list[plots.ForestRow] = []
    for label, appearances in by_arm.items():
        forest.append((label, None))
        for run, name in appearances:
            arm = run.results["arms"][name]
            figures = [estimate(arm[metric]) for metric in _METRICS]
            rows.append([label, run.name, arm["level"], *figures, plain(_minutes(run, name), ",.1f")])
            forest.append((run.name, [arm["auc"]]))
    headings = ["Arm", "Run", "By", *(METRIC_NAMES[metric] for metric in _METRICS), "Minutes"]
    caption = "Each arm in each run: means over folds with 95% intervals, and the minutes spent training."
    leaks = [notice for run in runs if (notice := leak_notice(run.results)).points]
    return [
        phantom_notice(list(runs)),
        _finding(runs),
        *leaks[:1],
        Table("side-by-side", caption, headings, rows, grouped=True),
        Figure(
            "AUC of each arm in each run, with 95% intervals.",
            {"side-by-side": plots.forest(forest, [""], "AUC", 0.5, auc_limits(forest))} if forest else {},
        ),
        *_across_runs(runs),
    ]


def _finding(runs: Sequence[RunContents]) -> Finding:
    sound = [
        (arm["auc"]["mean"], f"{quoted_arm(name, run.results)} in {run.name}")
        for run in runs
        for name, arm in run.results["arms"].items()
        if arm["auc"]["mean"] is not None and not arm["leak"]
    ]
    details = [f"In {run.name}: {finding(run.results).sentence}" for run in runs]
    if len(sound) < 2:
        return Finding(f"These {len(runs)} runs hold too few sound results to set side by side.", details)
    ends = [f"{decimal(auc)} ({where})" for auc, where in (min(sound), max(sound))]
    return Finding(f"Over {len(runs)} runs, the AUC ranged from {ends[0]} to {ends[1]}.", details)


def _across_runs(runs: Sequence[RunContents]) -> list[Block]:
    """Each planned comparison as a paired t-test in which a run's mean accuracy is one observation."""
    planned = {
        (c["first"], c["second"]): comparison_label(c, run.results)
        for run in runs
        for c in run.results["comparisons"]
    }
    tests = {}
    for pair, label in planned.items():
        joined = [run.results["arms"] for run in runs if set(pair) <= set(run.results["arms"])]
        if test := paired_t_test(*([arms[name]["accuracy"]["mean"] for arms in joined] for name in pair)):
            tests[label] = test
    corrected = holm([test["p"] for test in tests.values()])
    rows: list[list[Cell]] = [
        [
            label,
            count(test["pairs"]),
            plain(test["difference"], "+.3f"),
            plain(test["t"], ".2f"),
            probability(test["p"]),
            probability(p_holm),
        ]
        for (label, test), p_holm in zip(tests.items(), corrected, strict=True)
    ]
    overlapping = [
        f"{first.name} with {second.name}"
        for first, second in combinations(runs, 2)
        if first.samples["patient"].isin(second.samples["patient"]).any()
    ]
    caution = f"Some runs share patients ({listed(overlapping)}), so these t-tests overstate the evidence."
    return [
        Table(
            "across-runs",
            "Paired t-tests over the runs, each run's mean accuracy being one observation.",
            ["Comparison", "Runs", "Difference in accuracy", "t", "p", "Holm p"],
            rows,
        ),
        Text([caution] if rows and overlapping else []),
    ]


def _minutes(run: RunContents, arm: str) -> float | None:
    if run.record is None or arm not in run.record.arms:
        return None
    fits = {name: fit for named in stage_fits(run.record.arms[arm]).values() for name, fit in named.items()}
    return training_seconds(fits.values()) / 60
