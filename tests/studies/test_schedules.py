import pytest

import mammo_ray
from mammo_ray.cli import main
from mammo_ray.studies.loading import load_study


@pytest.mark.parametrize("patients", [20, 45])
def test_mstl_has_the_papers_steps_whatever_the_datasets_size(
    phantom_data, textured, tmp_path, capsys, patients
):
    data = phantom_data | {"mammograms": textured(patients)}
    fits = mammo_ray.run("mstl", data, tmp_path, {"max_folds": 1}, dry_run=True).fits
    assert [fit.steps for fit in fits] == [150 * 893, 150 * 493, 150 * 493]
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("preset", ["mstl-robustness", "mstl-vs-conventional", "mstl-vs-patch"])
def test_the_papers_other_tables_train_as_long(preset):
    stages = [stage for arm in load_study(preset).arms.values() for stage in arm.stages]
    lengths = {stage.name: (stage.training.epochs, stage.training.steps_per_epoch(1)) for stage in stages}
    assert (lengths["cells"], lengths["mammograms"]) == ((150, 893), (150, 493))


def test_one_pass_gives_the_short_epoch_and_a_warning(phantom_data, tmp_path, capsys):
    data = [f"--data={name}={place}" for name, place in phantom_data.items()]
    with pytest.raises(SystemExit, match="0"):
        main(["run", "mstl", *data, f"--out={tmp_path}", "--set=training.passes=1", "--dry-run"])
    printed = capsys.readouterr()
    assert "150 epochs of 56 samples, 600 steps" in printed.out
    assert "the mammograms stage gets 600 optimiser steps of adagrad, which is likely too few" in printed.err


@pytest.mark.parametrize(("epochs", "warned"), [(3, True), (100, False)])
def test_adam_is_judged_by_its_steps(phantom_data, tmp_path, capsys, epochs, warned):
    data = {"mammograms": phantom_data["mammograms"]}
    mammo_ray.run("recommended", data, tmp_path, {"epochs": epochs, "max_folds": 1}, dry_run=True)
    assert ("too few to learn" in capsys.readouterr().err) == warned
