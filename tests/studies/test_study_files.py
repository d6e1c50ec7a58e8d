import pytest

from mammo_ray.errors import UserError
from mammo_ray.studies.loading import load_study, study_yaml


@pytest.fixture
def load(tmp_path):
    def write_and_load(*texts, changes=None):
        for number, text in enumerate(texts):
            parent = f"extends: {number - 1}.yaml\n" if number else ""
            (tmp_path / f"{number}.yaml").write_text(parent + text)
        return load_study(str(tmp_path / f"{len(texts) - 1}.yaml"), changes)

    return write_and_load


def recipes(study):
    trainings = {name: arm.stages[-1].training for name, arm in study.arms.items()}
    return {name: (each.epochs, each.learning_rate) for name, each in trainings.items()}


def test_a_child_beats_its_parents_set_and_keeps_the_rest_of_it(load):
    study = load(
        "extends: recommended\nset: {epochs: 5, training.learning_rate: 0.5}",
        "stages: {mammograms: {training: {epochs: 40}}}\n"
        "arms: {slow: {stages: [mammograms]}, fast: {stages: [mammograms], set: {training.learning_rate: 0.9}}}",
    )
    assert recipes(study) == {"slow": (40, 0.5), "fast": (40, 0.9)}


def test_a_child_beats_an_inherited_arms_set_and_the_command_line_beats_all(load):
    parent = "stages: {m: {}}\narms: {a: {stages: [m], set: {epochs: 5}}, b: {stages: [m]}}\nset: {epochs: 7}"
    assert [each[0] for each in recipes(load(parent)).values()] == [5, 7]
    assert recipes(load(parent, "stages: {m: {training: {epochs: 9}}}"))["a"][0] == 9
    assert recipes(load(parent, "set: {epochs: 9}", changes={"training.epochs": 2}))["a"][0] == 2


def test_a_child_reaches_the_stages_of_a_saved_study_and_beats_its_search(load):
    saved = study_yaml(load_study("recommended", {"search.space": {"epochs": {"choices": [1, 2]}}})).decode()
    study = load(saved, "stages: {mammograms: {training: {epochs: 40}}}")
    assert recipes(study)["recommended"][0] == 40 and study.arms["recommended"].search is None


def test_a_childs_own_keys_beat_its_parents_set(load):
    assert load("extends: recommended\nset: {split.folds: 3}", "split: {folds: 4}").split.folds == 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stages: {mammogram: {training: {epochs: 40}}}", "'mammogram', which no arm uses"),
        ("set: {stages.mammogram.epochs: 40}", "'mammogram', which no arm uses"),
        (
            "stages:\n  mammograms:\n    training: {epochs: 4}\n    training: {batch_size: 16}",
            "line 5 repeats `training`",
        ),
        ("arms:\n  a: {stages: [mammograms]}\n  a: {stages: [mammograms]}", "line 4 repeats `a`"),
    ],
)
def test_nothing_that_was_written_is_ignored(load, text, message):
    with pytest.raises(UserError, match=message):
        load(f"extends: recommended\n{text}")


def test_names_as_people_write_them(load):
    text = "extends: recommended\nname: My study\narms: {2024: {stages: [mammograms]}, no: {stages: [mammograms]}}"
    study = load(f"{text}\nevaluation: {{comparisons: [[2024, 'no']]}}")
    assert (study.name, list(study.arms), study.evaluation.comparisons) == (
        "My study",
        ["2024", "no"],
        (("2024", "no"),),
    )
    assert list(load(text, changes={"arms": 2024}).arms) == ["2024"]
