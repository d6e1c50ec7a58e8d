import numpy as np
import pytest
from sklearn import metrics as reference

from mammo_ray.evaluation.metrics import FALSE_POSITIVE_RATES, auc, weighted_metrics, weighted_roc


def scored_cases(decimals, count=150):
    random = np.random.default_rng(decimals)
    malignant = random.random(count) < 0.4
    scores = np.clip(random.normal(0.4 + 0.2 * malignant, 0.2), 0, 1).round(decimals)
    return malignant, scores


def by_scikit_learn(labels, scores):
    called = scores >= 0.5
    alarms, hits, _ = reference.roc_curve(labels, scores, drop_intermediate=False)
    bins = np.minimum(scores * 10, 9).astype(int)
    return {
        "auc": reference.roc_auc_score(labels, scores),
        "accuracy": reference.accuracy_score(labels, called),
        "sensitivity": reference.recall_score(labels, called),
        "specificity": reference.recall_score(~labels, ~called),
        "f1": reference.f1_score(labels, called),
        "average_precision": reference.average_precision_score(labels, scores),
        "brier": reference.brier_score_loss(labels, scores),
        "calibration_error": sum(
            np.mean(bins == b) * abs(scores[bins == b].mean() - labels[bins == b].mean()) for b in set(bins)
        ),
        "specificity_at_90": 1 - alarms[hits >= 0.9].min(),
        "specificity_at_95": 1 - alarms[hits >= 0.95].min(),
    }


@pytest.mark.parametrize("decimals", [1, 8], ids=["ties", "no ties"])
@pytest.mark.parametrize("draws", [3, 300])
def test_a_weighting_gives_what_scikit_learn_gives_for_the_repeated_cases(decimals, draws):
    malignant, scores = scored_cases(decimals)
    weights = np.random.default_rng(0).poisson(1, (len(scores), draws)).astype(np.uint8)
    weights[:, 0] = 1
    ours = weighted_metrics(malignant, scores, scores >= 0.5, weights)
    for draw in (0, 1, -1):
        expected = by_scikit_learn(malignant.repeat(weights[:, draw]), scores.repeat(weights[:, draw]))
        assert {name: values[draw] for name, values in ours.items()} == pytest.approx(expected)


@pytest.mark.parametrize("decimals", [1, 8], ids=["ties", "no ties"])
def test_roc_curves_agree_with_scikit_learn(decimals):
    malignant, scores = scored_cases(decimals)
    weights = np.random.default_rng(0).poisson(1, (len(scores), 3)).astype(np.uint8)
    curves = weighted_roc(malignant, scores, weights)
    for draw in range(3):
        alarms, hits, _ = reference.roc_curve(malignant, scores, sample_weight=weights[:, draw])
        assert curves[:, draw] == pytest.approx(np.interp(FALSE_POSITIVE_RATES, alarms, hits))


def test_auc_comes_from_scores_and_not_from_calls():
    assert auc([0, 0, 1, 1], [0.6, 0.7, 0.8, 0.9]) == 1
    assert auc([0, 1, 0, 1], [0.3] * 4) == 0.5


@pytest.mark.parametrize(("labels", "scores"), [([1, 1], [0.2, 0.4]), ([], []), ([0, 1], [0.1, np.nan])])
def test_an_undefined_auc_is_none(labels, scores):
    assert auc(labels, scores) is None


def test_one_class_leaves_only_the_metrics_that_need_no_other():
    scores = np.array([0.2, 0.7])
    values = weighted_metrics(np.zeros(2, bool), scores, scores >= 0.5, np.ones((2, 1)))
    defined = {name for name, value in values.items() if np.isfinite(value[0])}
    assert defined == {"accuracy", "specificity", "brier", "calibration_error"}
