import numpy as np
import pytest
from scipy import stats

from mammo_ray.evaluation.significance import bootstrap_p, holm, paired_t_test

# Accuracies on DDSM, INbreast, MIAS and their mix, from Table 7 of the multi-stage transfer paper.
CONVENTIONAL = [85.723, 83.566, 90.670, 86.335]
MULTI_STAGE = [90.898, 96.371, 96.825, 89.688]
BEST_MULTI_STAGE = [100, 99.934, 99.921, 99.983]


def test_the_papers_p_values_are_reproduced():
    assert paired_t_test(MULTI_STAGE, CONVENTIONAL)["p"] == pytest.approx(0.0446, abs=5e-5)
    assert paired_t_test(BEST_MULTI_STAGE, CONVENTIONAL)["p"] == pytest.approx(0.00294, abs=5e-6)


def test_the_t_test_agrees_with_scipy_over_the_complete_pairs():
    ours, theirs = (
        paired_t_test([*CONVENTIONAL, None], [*MULTI_STAGE, 1]),
        stats.ttest_rel(CONVENTIONAL, MULTI_STAGE),
    )
    assert (ours["t"], ours["p"], ours["pairs"]) == pytest.approx((theirs.statistic, theirs.pvalue, 4))


def test_there_is_no_t_test_of_one_pair_or_of_equal_differences():
    assert paired_t_test([0.8], [0.7]) is None
    assert paired_t_test([0.8, 0.9], [0.7, 0.8]) is None


def test_holms_correction_steps_down_and_never_falls():
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert holm([0.02, None, 0.9]) == pytest.approx([0.06, None, 1])


def test_a_bootstrap_p_value_is_two_sided_and_never_zero():
    assert bootstrap_p(np.ones(199)) == bootstrap_p(-np.ones(199)) == 0.01
    assert bootstrap_p(np.zeros(199)) == 1
