import pytest

from mammo_ray.errors import UserError
from mammo_ray.studies.loading import changed_stage, load_study, parse_changes, preset_names, study_yaml


def stages(study):
    return [stage for arm in study.arms.values() for stage in arm.stages]


@pytest.mark.parametrize("preset", preset_names())
def test_a_resolved_study_loads_as_itself_and_short_keys_reach_everything(preset, tmp_path):
    study = load_study(preset, {"epochs": 2, "max_folds": 1})
    (tmp_path / "study.yaml").write_bytes(study_yaml(study))
    assert load_study(str(tmp_path / "study.yaml")) == study
    members = [changed_stage(arm.stages[-1], each) for arm in study.arms.values() for each in arm.ensemble]
    assert {stage.training.epochs for stage in stages(study) + members} == {2}
    assert (study.name, study.max_folds) == (preset, 1)


def test_dotted_keys_reach_one_stage_one_arm_or_all():
    assignments = ["stages.cells.training.epochs=3", "arms.control.stages.mammograms.training.epochs=4"]
    study = load_study("mstl", parse_changes([*assignments, "training.learning_rate=1e-2"]))
    assert [stage.training.epochs for stage in stages(study)] == [3, 150, 4]
    assert {stage.training.learning_rate for stage in stages(study)} == {0.01}


def test_keeping_some_arms_keeps_their_comparisons():
    study = load_study("cbam", parse_changes(["arms=both,none"]))
    assert (list(study.arms), study.evaluation.comparisons) == (["both", "none"], (("both", "none"),))


def test_a_file_extends_a_preset(tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_bytes(
        b"\xef\xbb\xbfextends: cbam\r\nset: {network.backbone: resnet18.tv_in1k}\r\nseeds: 2\r\n"
    )
    study = load_study(str(file))
    assert {stage.network.backbone for stage in stages(study)} == {"resnet18.tv_in1k"}
    assert (study.seeds, len(study.arms), study.split.folds) == (2, 4, 10)


def test_robustness_crosses_three_backbones_with_three_optimisers():
    arms = load_study("mstl-robustness").arms.values()
    pairs = [{(stage.network.backbone, stage.training.optimizer) for stage in arm.stages} for arm in arms]
    assert all(len(pair) == 1 for pair in pairs)
    assert len(set.union(*pairs)) == 9


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("epoch=3", "epoch: unknown key; did you mean epochs"),
        ("training.learning_rat=1", "did you mean learning_rate"),
        ("epochs=-1", "greater than or equal to 0"),
        ("input.size=5000", r"input.size: Input should be less than or equal to 2560"),
        ("training.passes={samples: 0}", r"passes.samples: Input should be greater"),
        ("input.size=[320, 160]", "needs unit: image, not cell"),
        ("epochs", "KEY=VALUE"),
        ("split=[1", "not valid YAML"),
        ("stages.cell.training.epochs=1", "no arm has a stage named 'cell'"),
        ("arms=best", "'best' is not one of mstl, control"),
        ("network.backbone=resnet50", "needs its weight tag"),
        ("evaluation.comparisons=[[mstl, other]]", "must name two of the arms"),
    ],
)
def test_a_mistake_is_named_once(assignment, message):
    with pytest.raises(UserError, match=message) as raised:
        load_study("mstl", parse_changes([assignment]))
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    "text", ["", "[1, 2]", "arms: [a]", "arms: {a: {stages: [x]}}", "extends: odd.yaml", "a: ["]
)
def test_a_malformed_file_is_a_users_mistake(text, tmp_path):
    (tmp_path / "odd.yaml").write_text(text)
    with pytest.raises(UserError):
        load_study(str(tmp_path / "odd.yaml"))
