import numpy as np
import pandas as pd
import pytest

from mammo_ray.errors import UserError
from mammo_ray.settings import Split
from mammo_ray.studies.splits import split_cells, split_folds


def cohort(patients, seed=0):
    rng = np.random.default_rng(seed)
    owners = np.repeat(np.arange(patients), rng.integers(1, 5, patients))
    # A few patients have both a benign and a malignant mass.
    labels = (rng.random(patients) < 0.4)[owners] ^ (rng.random(len(owners)) < 0.02)
    table = pd.DataFrame({"patient": [f"p{n}" for n in owners], "label": labels.astype(int)})
    sources = np.where(owners % 4 == 0, "small", "large")
    return table.assign(
        fingerprint=sources, sample_id=table.index.astype(str), site=rng.choice([*"abc"], len(owners))
    )


def patients_in(samples, roles, role):
    return set(samples["patient"][roles.index[roles == role]])


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    "settings", [{"folds": 3}, {"folds": 7, "validation": 0.3}, {"method": "group", "group_by": "site"}]
)
def test_no_patient_is_on_two_sides_and_each_sample_is_tested_once(settings, seed):
    samples = cohort(40 + 7 * seed, seed)
    folds = split_folds(samples, Split(seed=seed, **settings))
    for roles in folds:
        assert roles.groupby(samples["patient"]).nunique().max() == 1
    assert sorted(np.concatenate([roles.index[roles == "test"] for roles in folds])) == list(samples.index)


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        (Split(validation=0.25), (0.6, 0.2, 0.2)),
        (Split(validation=0.1), (0.72, 0.08, 0.2)),
        (Split(folds=10, repeats=5, validation=0.1), (0.81, 0.09, 0.1)),
        (Split(folds=10, repeats=5, validation=0.222), (0.7, 0.2, 0.1)),
    ],
)
def test_shares_hold_within_each_class_of_each_source(settings, shares):
    samples = cohort(2000)
    for roles in split_folds(samples, settings):
        patients = (
            samples.assign(role=roles)
            .groupby("patient")
            .agg({"label": "max", "fingerprint": "min", "role": "min"})
        )
        for _, stratum in patients.groupby(["fingerprint", "label"]):
            reached = stratum["role"].value_counts(normalize=True)
            assert list(reached[["train", "validation", "test"]]) == pytest.approx(shares, abs=0.01)


def test_repeats_have_disjoint_test_sets_and_disjoint_validation_sets():
    samples = cohort(300)
    folds = split_folds(samples, Split(folds=10, repeats=5))
    for role in ("test", "validation"):
        sets = [patients_in(samples, roles, role) for roles in folds]
        assert len(sets) == 5
        assert len(set.union(*sets)) == sum(map(len, sets)) > 100


def test_the_order_of_rows_does_not_matter_but_the_seed_does():
    samples = cohort(60)
    first = split_folds(samples, Split())[0]
    assert split_folds(samples[::-1], Split())[0].sort_index().equals(first)
    assert not split_folds(samples, Split(seed=1))[0].equals(first)


def test_a_given_column_is_followed_and_checked():
    samples = cohort(80)
    samples["split"] = np.where(samples["patient"].str.endswith("3"), "test", "train")
    (roles,) = split_folds(samples, Split(method="column"))
    assert ((roles == "test") == (samples["split"] == "test")).all()
    assert roles.groupby(samples["patient"]).nunique().max() == 1
    assert 5 <= len(patients_in(samples, roles, "validation")) <= 9

    samples.loc[samples[samples["split"] == "train"].duplicated("patient").idxmax(), "split"] = "test"
    with pytest.raises(UserError, match="1 patients on two sides"):
        split_folds(samples, Split(method="column"))


def test_cells_are_split_by_well_with_every_line_on_every_side():
    wells = [
        f"{line}{well}" for line in "ab" for well, size in enumerate((70, 12, 10, 8)) for _ in range(size)
    ]
    samples = pd.DataFrame({"patient": wells, "label": [0] * 100 + [1] * 100})
    roles = split_cells(samples, ["a", "b"], seed=0)
    assert roles.groupby(samples["patient"]).nunique().max() == 1
    assert pd.crosstab(samples["label"], roles).to_numpy().tolist() == [[10, 70, 20]] * 2
    with pytest.raises(UserError, match="line a has 2 wells"):
        split_cells(samples[~samples["patient"].isin(["a2", "a3"])], ["a", "b"], seed=0)
