import socket
from unittest import mock

import numpy as np
import pytest
import torch
from torch import distributed, multiprocessing

from mammo_ray.settings import Stage
from mammo_ray.studies.loading import changed_stage
from mammo_ray.training.device import Compute
from mammo_ray.training.feed import Samples
from mammo_ray.training.loop import Loop
from mammo_ray.training.optimizer import build_optimizer
from mammo_ray.training.schedule import learning_rate
from mammo_ray.training.team import Team

CPU = Compute(torch.device("cpu"), torch.float32)
SMALL = {"input.size": 32, "network.backbone": "test_resnet", "network.pretrained": False, "epochs": 3}


def stage_with(changes):
    return changed_stage(Stage(), SMALL | {"training.batch_size": 8, "augment.rotation": 20} | changes)


def data(count=21):
    labels = np.arange(count) % 2
    pixels = np.random.default_rng(0).integers(0, 40000, (count, 32, 32)).astype(np.uint16)
    pixels[labels == 1, 10:22, 10:22] += 20000
    return pixels, Samples(np.arange(count), np.arange(count), labels)


def trained(stages, until=None, checkpoint=None, team=None, count=21):
    pixels, samples = data(count)
    loop = Loop(stages[0], 0, pixels, CPU, team or Team())
    learners = [loop.learner(stage, 2) for stage in stages]
    if checkpoint:
        learners[0].restore(checkpoint)
    for _ in loop.epochs(learners, samples, samples, until):
        pass
    return learners, loop.score(learners, samples, views=2)


@pytest.mark.parametrize("optimizer", ["adagrad", "adamw", "sgd"])
def test_a_resumed_fit_equals_an_undisturbed_one(optimizer):
    stage = stage_with(
        {"network.dropout": 0.5, "training.optimizer": optimizer, "training.schedule": "cosine"}
    )
    (paused,), early = trained([stage], until=1)
    _, resumed = trained([stage], checkpoint=paused.checkpoint())
    _, undisturbed = trained([stage])
    assert torch.equal(resumed[0], undisturbed[0])
    assert not torch.equal(early[0], undisturbed[0])


def test_epochs_of_a_fixed_size_run_on_through_the_passes():
    stage = stage_with({"training.passes": {"samples": 30}})
    pixels, _ = data()
    feed = Loop(stage, 0, pixels, CPU, Team())._feed
    epochs = [feed.epoch_steps(21, epoch) for epoch in range(3)]
    assert [len(steps) for steps in epochs] == [4, 4, 4]
    for number in range(4):
        seen = [index for steps in epochs for round_, step in steps if round_ == number for index in step]
        assert sorted(seen) == list(range(21))


def test_frozen_layers_keep_their_weights_and_the_others_learn():
    stage = stage_with({"network.frozen_layers": 2, "training.weight_decay": 0.1})
    before = dict(Loop(stage, 0, None, CPU, Team()).backbone.model.named_parameters())
    after = trained([stage])[0][0].backbone.model.named_parameters()
    changed = {name.split(".")[0] for name, value in after if not torch.equal(value, before[name])}
    assert changed == {"layer2", "layer3", "layer4"}


def test_fits_that_share_a_backbone_get_what_they_would_alone():
    frozen = {"network.frozen": True, "network.pooling": "flatten", "network.dropout": 0.3}
    stages = [stage_with(frozen), stage_with(frozen | {"network.attention": "both", "epochs": 5})]
    learners, together = trained(stages)
    assert [learner.epoch for learner in learners] == [3, 5]
    for stage, logits in zip(stages, together, strict=True):
        assert torch.equal(trained([stage])[1][0], logits)


def test_early_stopping_keeps_the_best_epoch():
    stage = stage_with(
        {"epochs": 30, "training.patience": 2, "training.keep": "best", "training.learning_rate": 0.01}
    )
    pixels, samples = data()
    reversed_labels = Samples(samples.places, samples.keys, 1 - samples.labels)
    loop = Loop(stage, 0, pixels, CPU, Team())
    learner = loop.learner(stage, 2)
    for _ in loop.epochs([learner], samples, reversed_labels):
        pass
    learner.settle()
    losses = [epoch.validation_loss for epoch in learner.standing.history]
    assert len(losses) == np.argmin(losses) + 3 < 30
    (logits,) = loop.score([learner], samples, views=1)
    kept = torch.nn.functional.cross_entropy(logits, torch.from_numpy(reversed_labels.labels))
    assert kept.item() == pytest.approx(min(losses), abs=1e-5)


def test_dead_units_and_divergence_are_named():
    stage = stage_with({"network.dense": [8]})
    pixels, samples = data()
    loop = Loop(stage, 0, pixels, CPU, Team())
    dead = loop.learner(stage, 2)
    dead.head.dense[0].bias.data.fill_(-1e4)
    list(loop.epochs([dead], samples, samples))
    assert dead.standing.outcome == "constant"

    (diverged,), _ = trained([stage_with({"training.optimizer": "sgd", "training.learning_rate": 1e30})])
    assert (diverged.standing.outcome, diverged.epoch) == ("diverged", 1)


def test_the_mstl_recipe_starts_and_decays_as_keras_does():
    changes = {
        "training.optimizer": "adagrad",
        "training.schedule": "exponential",
        "training.learning_rate": 1e-3,
    }
    stage = stage_with(changes)
    learner = Loop(stage, 0, None, CPU, Team()).learner(stage, 2)
    optimizer = build_optimizer(learner.backbone, learner.head, stage.training)
    assert optimizer.defaults["initial_accumulator_value"] == 0.1
    rates = [learning_rate(stage.training, step, steps_per_epoch=10) for step in (0, 9, 10, 25)]
    assert rates == pytest.approx([1e-3, 1e-3, 0.96e-3, 0.96**2 * 1e-3])


EXACT = {
    "network.backbone": "resnet18.tv_in1k",
    "network.train_batch_norm": False,
    "training.optimizer": "sgd",
    "training.learning_rate": 0.01,
    "training.l2": 0.01,
    "epochs": 1,
}


def weights_after_an_epoch(team, count):
    (learner,), (logits,) = trained([stage_with(EXACT)], team=team, count=count)
    return torch.cat(
        [value.flatten() for part in (learner.backbone, learner.head) for value in part.parameters()]
    ), logits


def as_worker(rank, folder):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    torch.save([weights_after_an_epoch(Team(rank, 2), count) for count in (11, 9)], folder / f"{rank}.pt")


def test_two_workers_make_the_same_update_as_one(tmp_path, monkeypatch):
    """With 11 samples the last batch splits 2 and 1; with 9, one worker is left without."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    multiprocessing.spawn(as_worker, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    for count, (weights, logits), (others, _) in zip((11, 9), first, second, strict=True):
        alone, alone_logits = weights_after_an_epoch(Team(), count)
        assert torch.equal(weights, others)
        torch.testing.assert_close(weights, alone, atol=1e-6, rtol=0)
        torch.testing.assert_close(logits, alone_logits, atol=1e-4, rtol=0)
    assert (first[0][0] - first[1][0]).abs().max() > 1e-4


def test_sgd_survives_a_first_step_that_loss_scaling_skips():
    stage = stage_with({"training.optimizer": "sgd"})
    learner = Loop(stage, 0, None, CPU, Team()).learner(stage, 2)
    optimizer, scaler = (
        build_optimizer(learner.backbone, learner.head, stage.training),
        torch.amp.GradScaler("cpu"),
    )
    weight = learner.head.dense[0].weight
    expected = weight.detach() - stage.training.learning_rate
    for gradient in (torch.inf, 1):
        scaler.scale(gradient * weight.sum()).backward()
        with mock.patch("torch.empty_like", lambda like: torch.full_like(like, torch.nan)):
            scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    torch.testing.assert_close(weight.detach(), expected)
