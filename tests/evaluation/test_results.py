import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import confusion_matrix, roc_auc_score
from synthetic_scores import as_copies, make_predictions, make_samples, with_shuffled_labels

from mammo_ray.errors import UserError
from mammo_ray.evaluation.columns import reference_ranks
from mammo_ray.evaluation.results import check_evaluation, compute_results
from mammo_ray.settings import Evaluation

SAMPLES = make_samples(100)
PAIR = [("a", "b")]


def results_of(*arms, samples=SAMPLES, problems=None, **settings):
    evaluation = Evaluation(**{"resamples": 200, "subgroups": ()} | settings)
    results = compute_results(pd.concat(arms), samples, evaluation, problems or {})
    return json.loads(json.dumps(results, allow_nan=False))


def fold_aucs(cases):
    return [roc_auc_score(fold["label"], fold["score"]) for _, fold in cases.groupby("fold")]


def test_the_headline_is_the_mean_over_folds_of_the_test_rows():
    rows = make_predictions(SAMPLES)
    arm = results_of(rows, make_predictions(SAMPLES, auc=0.99, role="validation"))["arms"]["a"]
    expected = fold_aucs(rows)
    assert arm["auc"]["folds"] == pytest.approx(expected)
    assert (arm["auc"]["mean"], arm["auc"]["sd"]) == pytest.approx(
        (np.mean(expected), np.std(expected, ddof=1))
    )
    assert all(
        figure["low"] < figure["mean"] < figure["high"] for figure in (arm["auc"], arm["calibration_error"])
    )
    assert list(arm["confusion"]["pooled"].values()) == list(
        confusion_matrix(rows["label"], rows["score"] >= 0.5).flat
    )
    assert np.trapezoid(arm["roc"]["mean"], dx=0.01) == pytest.approx(arm["auc"]["mean"], abs=0.01)


def test_results_hold_no_ids_and_ignore_the_order_of_rows():
    rows = make_predictions(SAMPLES)
    samples = SAMPLES.assign(accession=SAMPLES["patient_id"])
    first, second = (results_of(r, samples=samples, subgroups=["accession"]) for r in (rows, rows[::-1]))
    assert first == second
    assert "P000" not in json.dumps(first)


def test_a_lesion_takes_its_views_mean_and_its_own_threshold():
    rows = make_predictions(SAMPLES, lesion_threshold=0.0)
    rows.loc[0, "label"] = 1
    lesions = rows.groupby("lesion_id").agg({"label": "max", "score": "mean", "fold": "first"})
    by_lesion = results_of(rows)["arms"]["a"]["by_level"]["lesion"]
    assert by_lesion["auc"]["folds"] == pytest.approx(fold_aucs(lesions))
    assert (by_lesion["sensitivity"]["mean"], by_lesion["counts"]["malignant"]) == (1, 51)


def test_lesion_and_image_arms_meet_on_the_images_that_both_scored():
    samples = SAMPLES.assign(image_id=SAMPLES["patient"])
    lesions = make_predictions(samples, "a")[20:]
    images = make_predictions(samples, "b", noise=1, unit="image")[::2]
    [comparison] = results_of(lesions, images, samples=samples, comparisons=PAIR)["comparisons"]
    highest = lesions.groupby("image_id").agg({"label": "max", "score": "max", "fold": "first"})
    first, second = fold_aucs(highest), fold_aucs(images[10:])
    assert (comparison["level"], comparison["counts"]["cases"]) == ("image", 90)
    assert comparison["difference"]["mean"] == pytest.approx(np.mean(first) - np.mean(second))
    assert comparison["t_test"]["auc"]["p"] == pytest.approx(stats.ttest_rel(first, second).pvalue)


@pytest.mark.parametrize(
    ("first", "second", "verdict"),
    [
        (0.95, 0.6, "higher"),
        (0.6, 0.95, "lower"),
        (0.8, 0.8, "no_evidence"),
        (0.45, 0.3, "neither_beats_chance"),
    ],
)
def test_verdicts(first, second, verdict):
    arms = make_predictions(SAMPLES, "a", first), make_predictions(SAMPLES, "b", second)
    assert results_of(*arms, comparisons=PAIR)["comparisons"][0]["verdict"] == verdict


def test_pairing_finds_a_small_steady_gain_and_holm_covers_the_named_comparisons():
    arms = [make_predictions(SAMPLES, name, auc) for name, auc in (("a", 0.82), ("b", 0.8), ("c", 0.8))]
    gain, none = results_of(*arms, comparisons=[("a", "b"), ("b", "c")])["comparisons"]
    assert gain["first_auc"]["low"] < gain["second_auc"]["mean"]
    assert (gain["verdict"], gain["p_holm"], gain["p_is_bound"]) == ("higher", 2 * gain["p"], True)
    assert (none["p"], none["p_is_bound"]) == (1, False)


def test_a_handful_of_patients_proves_nothing():
    few = SAMPLES[:12]
    results = results_of(
        *(make_predictions(few, a, auc, 1) for a, auc in (("a", 0.999), ("b", 0.2))), comparisons=PAIR
    )
    assert results["comparisons"][0]["verdict"] == "too_few_patients"
    assert "unreliable" in results["arms"]["a"]["problems"][0]


def test_one_class_a_constant_score_and_a_diverged_fit_are_each_reported():
    rows = make_predictions(SAMPLES)
    rows = rows[(rows["fold"] != 2) & ((rows["fold"] != 0) | (rows["label"] == 0))]
    rows.loc[rows["fold"] == 1, "score"] = 0.4
    whole = make_predictions(SAMPLES, "b", noise=1)
    results = results_of(rows, whole, problems={"a": ["fold 2 diverged"]}, comparisons=PAIR)
    arm = results["arms"]["a"]
    assert arm["auc"]["folds"][:3] == [None, 0.5, None]
    assert arm["auc"]["mean"] == pytest.approx(np.mean(fold_aucs(rows[rows["fold"] > 0])))
    assert arm["problems"] == [
        "fold 2 diverged",
        "fold 0 has only benign test cases, so it has no AUC",
        "fold 1 gives every sample one score",
    ]
    in_both = np.mean(fold_aucs(whole[whole["fold"].isin([1, 3, 4])]))
    assert results["comparisons"][0]["second_auc"]["mean"] == pytest.approx(in_both)


@pytest.mark.parametrize("rows", [0, 200])
def test_an_arm_without_predictions_has_no_figures(rows):
    results = results_of(make_predictions(SAMPLES)[:rows], problems={"a": [], "b": []}, comparisons=PAIR)
    assert results["arms"]["b"]["auc"]["mean"] is None
    assert results["comparisons"][0]["verdict"] == "unavailable"


def test_seeds_are_averaged_within_folds_and_cases_counted_once():
    seeds = [make_predictions(SAMPLES, noise=seed, seed=seed) for seed in (0, 1)]
    results = results_of(*seeds)
    arm = results["arms"]["a"]
    assert not results["conditional_on_fits"]
    assert arm["auc"]["folds"] == pytest.approx(np.mean([fold_aucs(rows) for rows in seeds], axis=0))
    assert arm["auc"]["seeds"] == pytest.approx([np.mean(fold_aucs(rows)) for rows in seeds])
    assert arm["counts"]["cases"] == sum(arm["confusion"]["pooled"].values()) == 200


def test_external_patients_count_once_however_many_folds_score_them():
    visitors = make_samples(60, "clinic")
    samples = pd.concat([SAMPLES, visitors])

    def external(noises):
        folds = [make_predictions(visitors, noise=n, fold=f, role="external") for f, n in enumerate(noises)]
        arms = [rows.assign(arm=arm) for rows in (make_predictions(SAMPLES), *folds) for arm in "ab"]
        return results_of(*arms, samples=samples, comparisons=PAIR), np.mean(
            [f["score"] for f in folds], axis=0
        )

    once, five_times = (external([0] * n)[0]["arms"]["a"]["external"]["clinic"]["auc"] for n in (1, 5))
    assert (five_times["low"], five_times["high"]) == pytest.approx((once["low"], once["high"]))
    results, mean_scores = external([0, 1, 2])
    ensemble = results["arms"]["a"]["external"]["clinic"]["ensemble"]
    assert ensemble["auc"]["mean"] == pytest.approx(roc_auc_score(visitors["label"], mean_scores))
    assert results["external_comparisons"]["clinic"][0]["t_test"] == {"auc": None, "accuracy": None}


def test_a_mix_is_reported_for_each_dataset_even_where_their_ids_collide():
    other = SAMPLES.assign(dataset="other", patient="other/" + SAMPLES["patient"])
    parts = {"films": make_predictions(SAMPLES, auc=0.9), "other": make_predictions(other, auc=0.6)}
    arm = results_of(*parts.values(), samples=pd.concat([SAMPLES, other]))["arms"]["a"]
    assert arm["by_level"]["lesion"]["counts"]["cases"] == 200
    for name, rows in parts.items():
        assert arm["by_dataset"][name]["auc"]["folds"] == pytest.approx(fold_aucs(rows))


def test_subgroups_default_to_columns_of_few_values_and_small_ones_get_no_figure():
    samples = SAMPLES.assign(score=["small"] * 12 + [None] * 188, age=(np.arange(200) // 4 + 30).astype(str))
    samples.loc[100:, "score"] = "large"
    rows = make_predictions(samples)
    groups = results_of(rows, samples=samples, subgroups=None)["arms"]["a"]["subgroups"]
    assert set(groups) == {"laterality", "view", "density", "birads", "score"}
    assert list(groups["score"]) == ["large", "small", "(not given)"]
    assert groups["score"]["small"]["auc"] is None
    assert groups["score"]["large"]["auc"]["mean"] == pytest.approx(
        roc_auc_score(rows["label"][100:], rows["score"][100:])
    )
    ages = results_of(rows, samples=samples, subgroups=["age"])["arms"]["a"]["subgroups"]["age"]
    assert list(ages) == ["30 to 42", "43 to 54", "55 to 67", "68 to 79"]


def test_leaky_arms_are_marked_and_set_against_their_controls():
    shuffled = with_shuffled_labels(SAMPLES)
    results = results_of(
        as_copies(make_predictions(SAMPLES, "copy", 0.99), "copy"),
        as_copies(make_predictions(SAMPLES, "patient", 0.7), "patient"),
        as_copies(make_predictions(shuffled, "copy-s", 0.99), "copy"),
        as_copies(make_predictions(shuffled, "patient-s", 0.5), "patient"),
    )
    assert results["arms"]["copy-s"]["leak"] == {"split_by": "copy", "leaks": True, "shuffled_labels": True}
    assert results["arms"]["patient"]["leak"] == {
        "split_by": "patient",
        "leaks": False,
        "shuffled_labels": False,
    }
    assert [(c["first"], c["second"], c["paired_by"], c["verdict"]) for c in results["inflation"]] == [
        ("copy", "patient", "patient", "higher"),
        ("copy-s", "patient-s", "patient", "higher"),
    ]


def test_a_hash_in_a_real_sample_id_is_not_a_copy():
    samples = SAMPLES.assign(sample_id=SAMPLES["sample_id"] + "#1")
    assert results_of(make_predictions(samples), samples=samples)["arms"]["a"]["leak"] is None


def test_the_reference_is_compared_on_the_cases_that_it_ranks():
    samples = SAMPLES.assign(birads=SAMPLES["birads"].mask(SAMPLES.index < 20, "0"))
    rows = make_predictions(samples)
    [comparison] = results_of(rows, samples=samples, reference="birads")["reference"]["comparisons"]
    ranks = samples["birads"].map({"3": 0, "4a": 1, "4b": 2, "4c": 3, "5": 4})
    assert comparison["unranked_cases"] == 20
    assert comparison["first_auc"]["mean"] == pytest.approx(np.mean(fold_aucs(rows[20:])))
    assert comparison["second_auc"]["mean"] == pytest.approx(
        np.mean(fold_aucs(rows.assign(score=ranks)[20:]))
    )


def test_birads_is_read_as_radiologists_write_it():
    written = ["2", "BI-RADS 3", "4A", "4b", " 4c", "5.0", "0", "6", None]
    ranks = reference_ranks(pd.DataFrame({"verdict": written}), "verdict")
    assert (np.diff(ranks[:6]) > 0).all()
    assert ranks[6:].isna().all()
    assert reference_ranks(pd.DataFrame({"risk": ["0", "6"]}), "risk").tolist() == [0, 6]


@pytest.mark.parametrize(
    ("settings", "label_from", "message"),
    [
        ({"subgroups": ["site"]}, [], "'site'.*Choose from: .*density"),
        ({"subgroups": ["patient_id"]}, [], "not a descriptive column"),
        ({"reference": "grade"}, [], "'grade'"),
        ({"reference": "view"}, [], "'CC' has no order"),
        ({"reference": "vendor"}, [], "fewer than two"),
        ({"reference": "birads"}, ["birads"], "labels were made from it"),
    ],
)
def test_what_cannot_be_measured_is_refused_before_training(settings, label_from, message):
    with pytest.raises(UserError, match=message):
        check_evaluation(Evaluation(**settings), SAMPLES, label_from)
