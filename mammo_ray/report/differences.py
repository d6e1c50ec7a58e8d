"""Whether arms differ: from each other, from their leak-free controls and from the reference."""

from typing import Any

from mammo_ray.report import plots
from mammo_ray.report.blocks import Block, Cell, Figure, Table, Text, estimate, plain, probability
from mammo_ray.report.wording import VERDICTS, comparison_label, counted

_READING = (
    "A difference counts when its interval excludes zero and its corrected p-value is below 0.05. "
    "No evidence of a difference does not show that two arms are equal: the interval says how far apart they "
    "could be. A p-value marked ≤ is the smallest that the resamples can show."
)
_T_TESTS = (
    "The t-tests pair the folds, as is common in the literature. They are uncorrected, and since folds share "
    "training patients they overstate the evidence; the conclusion does not use them."
)


def differences(results: dict[str, Any]) -> list[Block]:
    planned = {(comparison["first"], comparison["second"]) for comparison in results["comparisons"]}
    unplanned = any((c["first"], c["second"]) not in planned for c in results["inflation"])
    families = [
        ("comparisons", "Planned comparisons", results["comparisons"]),
        ("inflation", "Inflation by each way of splitting", results["inflation"] if unplanned else []),
    ]
    for number, (dataset, comparisons) in enumerate(results["external_comparisons"].items(), start=1):
        families.append((f"comparisons-external-{number}", f"On external {dataset}", comparisons))
    notes = [_READING]
    if reference := results["reference"]:
        families.append(("reference", f"Against {reference['column']}", reference["comparisons"]))
        if unranked := max((c["unranked_cases"] for c in reference["comparisons"]), default=0):
            notes.append(
                f"{reference['column']} gives no rank to {counted(unranked, 'case')} (empty, or "
                "BI-RADS 0 or 6). Both sides of its comparisons leave those out."
            )
    families = [family for family in families if family[2]]
    if not families:
        return []
    return [
        _figure({title: comparisons for _, title, comparisons in families}, results),
        Text(notes),
        *(_table(name, title, comparisons, results) for name, title, comparisons in families),
    ]


def _figure(families: dict[str, list[dict[str, Any]]], results: dict[str, Any]) -> Figure:
    rows: list[plots.ForestRow] = []
    ends = []
    for title, comparisons in families.items():
        measured = [comparison for comparison in comparisons if comparison["difference"]["low"] is not None]
        if measured and len(families) > 1:
            rows.append((title, None))
        rows += [
            (comparison_label(comparison, results), [comparison["difference"]]) for comparison in measured
        ]
        ends += [comparison["difference"][end] for comparison in measured for end in ("low", "high")]
    caption = (
        "Differences in AUC, the first minus the second, with 95% intervals from the same resampled patients."
    )
    if not ends:
        return Figure(caption, {})
    low, high = min(0, *ends), max(0, *ends)
    margin = max(0.01, (high - low) / 10)
    return Figure(
        caption,
        {"differences": plots.forest(rows, [""], "Difference in AUC", 0, (low - margin, high + margin))},
    )


def _table(name: str, title: str, comparisons: list[dict[str, Any]], results: dict[str, Any]) -> Table:
    over_folds = any(test for comparison in comparisons for test in comparison["t_test"].values())
    rows = []
    for comparison in comparisons:
        tests = [probability(test and test["p"]) for test in comparison["t_test"].values()]
        row: list[Cell] = [
            comparison_label(comparison, results),
            comparison["level"],
            plain(comparison["first_auc"]["mean"]),
            plain(comparison["second_auc"]["mean"]),
            estimate(comparison["difference"], signed=True),
            probability(comparison["p"], comparison["p_is_bound"]),
            probability(comparison["p_holm"], comparison["p_is_bound"]),
        ]
        rows.append([*row, *(tests if over_folds else []), VERDICTS[comparison["verdict"]]])
    headings = ["Comparison", "By", "First AUC", "Second AUC", "Difference", "p", "Holm p"]
    headings += ["t-test p, AUC", "t-test p, accuracy"] if over_folds else []
    caption = f"{title}: a paired patient bootstrap, with Holm's correction over this table."
    return Table(name, f"{caption} {_T_TESTS}" if over_folds else caption, [*headings, "Conclusion"], rows)
