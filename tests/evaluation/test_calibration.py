import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_curve

from mammo_ray.evaluation.calibration import choose_threshold, fit_calibration
from mammo_ray.settings import Evaluation


def overconfident(count=400):
    random = np.random.default_rng(0)
    true_log_odds = random.normal(0, 1.5, count)
    return 4 * true_log_odds + 3, random.random(count) < expit(true_log_odds)


def test_the_fit_is_logistic_regression_on_platts_targets():
    log_odds, labels = overconfident()
    positives, negatives = labels.sum(), (~labels).sum()
    targets = np.where(labels, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    expected = LogisticRegression(C=1e12, tol=1e-10).fit(
        np.tile(log_odds, 2)[:, None], np.repeat([1, 0], len(labels)), np.append(targets, 1 - targets)
    )
    calibration = fit_calibration(log_odds, labels)
    assert calibration.fitted
    assert calibration.prevalence == labels.mean()
    assert calibration.apply(log_odds) == pytest.approx(
        expected.predict_proba(log_odds[:, None])[:, 1], abs=1e-5
    )


def test_separated_classes_keep_their_order_and_stay_short_of_certainty():
    log_odds = np.array([-900, -800, -700, -600, -500, 500, 600, 700, 800, 900], dtype=np.float32)
    scores = fit_calibration(log_odds, log_odds > 0).apply(log_odds)
    assert scores.dtype == np.float64
    assert (np.diff(scores) > 0).all()
    assert 0.01 < scores[0] < scores[-1] < 0.99


@pytest.mark.parametrize(
    ("log_odds", "labels"),
    [
        pytest.param(np.arange(10), [0] * 6 + [1] * 4, id="too few malignant"),
        pytest.param(np.arange(10), [1] * 5 + [0] * 5, id="reversed"),
        pytest.param(np.full(10, 0.3), [0, 1] * 5, id="constant"),
        pytest.param([], [], id="no cases"),
    ],
)
def test_without_grounds_for_a_fit_the_scores_are_left_alone(log_odds, labels):
    calibration = fit_calibration(log_odds, labels)
    assert (calibration.fitted, calibration.slope, calibration.intercept) == (False, 1, 0)


def test_youdens_threshold_reaches_the_best_point_of_the_roc_curve():
    log_odds, labels = overconfident()
    scores = expit(log_odds)
    called = scores >= choose_threshold(scores, labels, Evaluation(threshold="youden"))
    alarms, hits, _ = roc_curve(labels, scores)
    assert called[labels].mean() - called[~labels].mean() == pytest.approx((hits - alarms).max())


def test_a_sensitivity_threshold_is_the_highest_that_reaches_its_target():
    scores, labels = np.arange(1, 21) / 21, np.tile([0, 1], 10)
    threshold = choose_threshold(scores, labels, Evaluation(threshold="sensitivity", target_sensitivity=0.9))
    assert threshold == pytest.approx(3.5 / 21)


def test_a_fixed_threshold_stands_and_a_rule_without_enough_cases_gives_a_half():
    assert choose_threshold([0.1, 0.3], [0, 1], Evaluation(threshold=0.25)) == 0.25
    assert choose_threshold([0.1, 0.3], [0, 1], Evaluation(threshold="youden")) == 0.5
    assert choose_threshold([0.2] * 20, [0, 1] * 10, Evaluation(threshold="youden")) == 0.5
