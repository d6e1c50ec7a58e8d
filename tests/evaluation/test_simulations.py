"""The intervals and tests keep their promises on data whose truth is known. `-s` prints the rates."""

import numpy as np
import pandas as pd
from synthetic_scores import make_predictions, make_samples

from mammo_ray.evaluation.bootstrap import ALPHA, Bootstrap, interval
from mammo_ray.evaluation.significance import bootstrap_p

TRIALS = 400
TRUE_AUC = 0.8


def test_intervals_cover_the_truth_and_equal_arms_rarely_differ():
    samples = make_samples(200)
    by_patient = Bootstrap(make_predictions(samples), 2000)
    covered, differed = [], []
    for trial in range(TRIALS):
        arms = [make_predictions(samples, auc=TRUE_AUC, noise=[trial, arm]) for arm in range(2)]
        first, second = (by_patient.estimate(arm, core_only=True)["auc"].draws for arm in arms)
        covered += [covers(first), covers(second)]
        differed.append(bootstrap_p((first - second)[1:]) < ALPHA)
    print(f"coverage {np.mean(covered):.3f}, false differences {np.mean(differed):.3f}")
    assert 0.925 <= np.mean(covered) <= 0.975
    assert 0.025 <= np.mean(differed) <= 0.075


def test_resampling_views_in_place_of_patients_would_not_cover():
    samples = make_samples(200)
    by_view = Bootstrap(make_predictions(samples, patient=samples["sample_id"]), 300)
    arms = (make_predictions(samples, noise=trial, patient=samples["sample_id"]) for trial in range(200))
    coverage = np.mean([covers(by_view.estimate(arm, core_only=True)["auc"].draws) for arm in arms])
    print(f"coverage by view {coverage:.3f}")
    assert coverage < 0.9


def test_seeds_that_disagree_widen_the_interval():
    samples = make_samples(400)

    def width(aucs):
        rows = pd.concat([make_predictions(samples, auc=auc, seed=seed) for seed, auc in enumerate(aucs)])
        figure = interval(Bootstrap(rows, 300).estimate(rows, core_only=True)["auc"].draws)
        return figure["high"] - figure["low"]

    assert width([0.6, 0.8, 0.95]) > 2 * width([0.8, 0.8, 0.8])


def covers(draws):
    figure = interval(draws)
    return figure["low"] <= TRUE_AUC <= figure["high"]
