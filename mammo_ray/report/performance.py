"""The sections on how well each arm did, made from `results.json`."""

from collections.abc import Sequence
from typing import Any

from mammo_ray.evaluation.metrics import CALIBRATION_BINS, CORE_METRICS, METRICS, MIN_CASES
from mammo_ray.report import plots
from mammo_ray.report.blocks import Block, Cell, Figure, Table, count, estimate, extent, plain
from mammo_ray.report.wording import METRIC_NAMES, arm_label, decimal, with_interval

Results = dict[str, Any]
LONG_TABLE = 24
_INTERVALS = "with 95% intervals from resampling patients"
_DECISION_METRICS = METRICS[:5]


def arms_table(results: Results) -> Table:
    rows: list[list[Cell]] = []
    for label, arm in _arms(results, tested_only=False):
        auc, *rates = _cells(arm, _DECISION_METRICS)
        rows.append(
            [label, arm["level"], count(arm["counts"]["patients"]), auc, plain(arm["auc"]["sd"]), *rates]
        )
    headings = ["Arm", "By", "Patients", "AUC", "SD", *_headings(_DECISION_METRICS[1:])]
    over = "means over folds" if len(results["folds"]) > 1 else "one test set"
    caption = (
        f"Test results: {over}, {_INTERVALS}. SD is the deviation of the folds' AUCs. Malignant is positive."
    )
    return Table("arms", caption, headings, rows)


def roc(results: Results) -> list[Block]:
    compared = [c for c in (results["reference"] or {}).get("comparisons", []) if c["roc"]]
    averaged = ", averaged over folds" if len(results["folds"]) > 1 else ""
    caption = f"ROC curves on the test patients{averaged}, with pointwise 95% bands."
    reference = None
    if compared:
        reference = (
            f"{compared[0]['second']} (reference)",
            _auc(compared[0]["second_auc"]),
            compared[0]["roc"],
        )
        caption += f" The line with crosses is {compared[0]['second']}, on the cases that it ranks."
    series = [(label, _auc(arm["auc"]), arm["roc"]) for label, arm in _arms(results) if arm["roc"]]
    return [Figure(caption, {"roc": plots.roc_curves(series, reference)} if series else {})]


def further_metrics(results: Results) -> list[Block]:
    arms, others = _arms(results), METRICS[len(_DECISION_METRICS) :]
    by_fold: list[list[Cell]] = [
        [label, str(fold), *(plain(arm[name]["folds"][index]) for name in _DECISION_METRICS)]
        for label, arm in arms
        for index, fold in enumerate(results["folds"])
    ]
    by_seed: list[list[Cell]] = [
        [label, str(seed), plain(auc)] for label, arm in arms for seed, auc in _seeds(arm, results)
    ]
    return [
        Table(
            "metrics",
            f"Further metrics, {_INTERVALS}. The specificities are read from the test ROC curve.",
            ["Arm", *_headings(others)],
            [[label, *_cells(arm, others)] for label, arm in arms],
        ),
        _breakdown(
            "levels",
            "Results by view, by lesion (the mean of its views' scores) and by image (its highest score).",
            "By",
            arms,
            "by_level",
        ),
        _breakdown("datasets", "Results for each dataset of the mix.", "Dataset", arms, "by_dataset"),
        Table(
            "folds",
            "Results in each fold.",
            ["Arm", "Fold", *_headings(_DECISION_METRICS)],
            by_fold if len(results["folds"]) > 1 else [],
            grouped=True,
            folded=len(by_fold) > LONG_TABLE,
        ),
        Table(
            "seeds",
            "Mean AUC over folds for each training seed.",
            ["Arm", "Seed", "AUC"],
            by_seed,
            grouped=True,
            folded=len(by_seed) > LONG_TABLE,
        ),
    ]


def external(results: Results) -> list[Block]:
    rows, panels = [], {}
    datasets = list(results["external_comparisons"])
    for number, dataset in enumerate(datasets, start=1):
        scored = [
            (label, arm["external"][dataset]) for label, arm in _arms(results) if dataset in arm["external"]
        ]
        for label, figures in scored:
            for level, folds in figures["by_level"].items():
                patients = count(folds["counts"]["patients"])
                models = {"mean of folds": folds, "ensemble": figures["ensemble_by_level"][level]}
                for model, values in models.items():
                    rows.append(
                        [f"{label} on {dataset}", level, model, patients, *_cells(values, CORE_METRICS)]
                    )
        series = [(f"{label} on {dataset}", _auc(f["auc"]), f["roc"]) for label, f in scored if f["roc"]]
        if series:
            panels[f"roc-external-{number}"] = plots.roc_curves(series)
    caption = (
        "Results on external patients, whom every fold's model scored. The ensemble takes the mean of the "
        "folds' scores and decides at the mean of their thresholds."
    )
    headings = ["Arm", "By", "Model", "Patients", *_headings(CORE_METRICS)]
    return [
        Table("external", caption, headings, rows, grouped=True),
        Figure("ROC curves on external patients, averaged over the folds' models.", panels),
    ]


def confusion(results: Results) -> list[Block]:
    panels = {}
    rows: list[list[Cell]] = []
    outcomes = ("true_malignant", "false_benign", "false_malignant", "true_benign")
    for number, (label, arm) in enumerate(_arms(results), start=1):
        folds = {f"Fold {fold['fold']}": fold for fold in arm["confusion"]["folds"]}
        matrices = (folds if len(results["folds"]) > 1 else {}) | {"Pooled": arm["confusion"]["pooled"]}
        panels[f"confusion-{number}"] = plots.confusion_matrices(f"{label}, by {arm['level']}", matrices)
        rows += [[label, name, *(count(counts[o]) for o in outcomes)] for name, counts in matrices.items()]
    caption = "Rows are the truth, and columns the call: benign (B) or malignant (M). Shading is by row."
    if len(results["seeds"]) > 1:
        caption += " Counts are means over seeds."
    headings = ["Arm", "Fold", "True positive", "False negative", "False positive", "True negative"]
    return [
        Figure(f"Confusion matrices of the test cases. {caption}", panels),
        Table("confusion", "The confusion matrices as counts.", headings, rows, grouped=True, folded=True),
    ]


def calibration(results: Results) -> list[Block]:
    series = []
    rows: list[list[Cell]] = []
    for label, arm in _arms(results):
        fits = arm["calibration"]["fits"]
        detail = f"Brier {decimal(arm['brier']['mean'])}, error {decimal(arm['calibration_error']['mean'])}"
        series.append((label, detail, arm["calibration"]["bins"]))
        rows.append(
            [
                label,
                f"{sum(fit['calibrated'] for fit in fits)} of {len(fits)}",
                plain(arm["calibration"]["validation_prevalence"]),
                plain(arm["counts"]["malignant"] / arm["counts"]["cases"]),
                extent([fit["threshold"] for fit in fits], ".3f"),
                extent([fit["lesion_threshold"] for fit in fits], ".3f")
                if "lesion" in arm["by_level"]
                else plain(None),
            ]
        )
    return [
        Figure(
            f"Calibration of the pooled test scores in {CALIBRATION_BINS} equal bins. On the diagonal, a "
            "score is the probability that it claims to be. Larger markers hold more cases.",
            {"calibration": plots.reliability_curves(series)} if series else {},
        ),
        Table(
            "thresholds",
            "Calibration and thresholds. Scores assume the prevalence of malignancy among the validation "
            f"cases. A fit stays uncalibrated where those hold fewer than {MIN_CASES} of a class, or where "
            "its scores do not rise with malignancy.",
            [
                "Arm",
                "Fits calibrated",
                "Validation prevalence",
                "Test prevalence",
                "Threshold",
                "For a lesion",
            ],
            rows,
        ),
    ]


def subgroups(results: Results) -> list[Block]:
    arms = _arms(results)
    rows = [
        [label, column, value, count(group["counts"]["patients"]), *_cells(group, CORE_METRICS)]
        for label, arm in arms
        for column, groups in arm["subgroups"].items()
        for value, group in groups.items()
    ]
    caption = (
        f"AUC in each subgroup, over all folds' test cases together, {_INTERVALS}. Brackets count "
        f"patients. A subgroup with fewer than {MIN_CASES} patients of a class has no figure. These figures "
        "are exploratory, with no correction for their number."
    )
    panels = {}
    if any(
        group["auc"] for _, arm in arms for groups in arm["subgroups"].values() for group in groups.values()
    ):
        across = 4 if len(arms) % 4 == 0 else 3
        for number, start in enumerate(range(0, len(arms), across), start=1):
            panels[f"subgroups-{number}"] = _subgroup_forest(arms[start : start + across])
    headings = ["Arm", "Column", "Value", "Patients", *_headings(CORE_METRICS)]
    every = f"Results in each subgroup that has at least {MIN_CASES} patients of each class."
    return [
        Figure(caption, panels),
        Table("subgroups", every, headings, rows, grouped=True, folded=bool(panels)),
    ]


def _subgroup_forest(arms: list[tuple[str, Any]]) -> bytes:
    patients: dict[str, dict[str, int]] = {}
    for _, arm in arms:
        for column, groups in arm["subgroups"].items():
            for value, group in groups.items():
                sizes = patients.setdefault(column, {})
                sizes[value] = max(sizes.get(value, 0), group["counts"]["patients"])
    rows: list[plots.ForestRow] = []
    for column, sizes in patients.items():
        rows.append((column, None))
        for value, size in sizes.items():
            figures = [arm["subgroups"][column].get(value, {}).get("auc") for _, arm in arms]
            rows.append((f"{value} ({size:,})", figures))
    return plots.forest(rows, [label for label, _ in arms], "AUC", 0.5, auc_limits(rows))


def auc_limits(rows: Sequence[plots.ForestRow]) -> tuple[float, float]:
    lows = [f["low"] for _, figures in rows for f in figures or () if f and f["low"] is not None]
    return min([0.48, *lows]) - 0.02, 1.0


def _arms(results: Results, tested_only: bool = True) -> list[tuple[str, Any]]:
    return [
        (arm_label(name, results), arm)
        for name, arm in results["arms"].items()
        if arm["counts"]["cases"] or not tested_only
    ]


def _breakdown(name: str, caption: str, heading: str, arms: list[tuple[str, Any]], key: str) -> Table:
    rows = [
        [label, part, count(figures["counts"]["cases"]), *_cells(figures, CORE_METRICS)]
        for label, arm in arms
        for part, figures in arm[key].items()
    ]
    headings = ["Arm", heading, "Cases", *_headings(CORE_METRICS)]
    divided = len(rows) > len(arms)
    return Table(
        name, caption, headings, rows if divided else [], grouped=True, folded=len(rows) > LONG_TABLE
    )


def _seeds(arm: dict[str, Any], results: Results) -> list[tuple[int, float | None]]:
    return list(zip(results["seeds"], arm["auc"]["seeds"], strict=True)) if len(results["seeds"]) > 1 else []


def _cells(figures: dict[str, Any], metrics: Sequence[str]) -> list[Cell]:
    return [estimate(figures[name]) for name in metrics]


def _headings(metrics: Sequence[str]) -> list[str]:
    return [METRIC_NAMES[name] for name in metrics]


def _auc(figure: dict[str, Any]) -> str:
    return f"AUC {with_interval(figure)}"
