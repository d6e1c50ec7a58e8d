import socket
from unittest import mock

import numpy as np
import pytest
import torch
import torchvision
from torch import distributed, multiprocessing

from mammo_ray.settings import Stage
from mammo_ray.studies.loading import changed_stage
from mammo_ray.tasks.classification import Classification
from mammo_ray.tasks.losses import cross_entropy, focal, smoothed
from mammo_ray.tasks.registry import build_task
from mammo_ray.training.batches import BatchLoader, Examples
from mammo_ray.training.device import Compute
from mammo_ray.training.distributed import DistributedContext
from mammo_ray.training.optimizer import build_optimizer
from mammo_ray.training.schedule import learning_rate
from mammo_ray.training.trainer import Trainer

CPU = Compute(torch.device("cpu"), torch.float32)
SMALL = {"input.size": 32, "network.backbone": "test_resnet", "network.pretrained": False, "epochs": 3}


def stage_with(changes):
    return changed_stage(Stage(), SMALL | {"training.batch_size": 8, "augment.rotation": 20} | changes)


def data(count=21):
    labels = np.arange(count) % 2
    pixels = np.random.default_rng(0).integers(0, 40000, (count, 32, 32)).astype(np.uint16)
    pixels[labels == 1, 10:22, 10:22] += 20000
    return pixels, Examples(np.arange(count), np.arange(count), {"label": labels})


def trainer_of(stage, pixels=None, context=None, compute=CPU, task=None):
    context = context or DistributedContext()
    return Trainer(
        task or build_task(stage), 0, BatchLoader(pixels, stage.training, 0, context), compute, context
    )


def trained(stages, stop_epoch=None, checkpoint=None, context=None, count=21):
    pixels, samples = data(count)
    trainer = trainer_of(stages[0], pixels, context)
    learners = [trainer.learner(build_task(stage)) for stage in stages]
    if checkpoint:
        learners[0].restore(checkpoint)
    for _ in trainer.epochs(learners, samples, samples, stop_epoch):
        pass
    return learners, trainer.score(learners, samples, views=2)


@pytest.mark.parametrize("optimizer", ["adagrad", "adamw", "sgd"])
def test_a_resumed_fit_equals_an_undisturbed_one(optimizer):
    stage = stage_with(
        {"network.dropout": 0.5, "training.optimizer": optimizer, "training.schedule": "cosine"}
    )
    (paused,), early = trained([stage], stop_epoch=1)
    _, resumed = trained([stage], checkpoint=paused.checkpoint())
    _, undisturbed = trained([stage])
    assert torch.equal(resumed[0], undisturbed[0])
    assert not torch.equal(early[0], undisturbed[0])


def test_epochs_of_a_fixed_size_run_on_through_the_passes():
    stage = stage_with({"training.passes": {"samples": 30}})
    _, examples = data()
    loader = BatchLoader(np.arange(21), stage.training, 0)
    epochs = [list(loader.training(examples, epoch, least=2)) for epoch in range(3)]
    assert [len(steps) for steps in epochs] == [4, 4, 4]
    drawn = np.concatenate([batch.pixels for steps in epochs for (batch,) in steps])
    assert np.sort(drawn.reshape(4, 21)).tolist() == [list(range(21))] * 4


def test_balanced_sampling_fills_half_of_a_pass_with_the_rare_class_and_augments_each_draw_anew():
    stage, labels = stage_with({"training.sampling": "balanced"}), np.arange(200) < 4
    targets = {"label": labels.astype(int)}
    weights = build_task(stage, class_counts=(196, 4)).sampling_weights(targets)
    examples, loader = (
        Examples(np.arange(200), 1000 * np.arange(200), targets, weights),
        BatchLoader(np.arange(200), stage.training, 0),
    )
    passes = [[batch for (batch,) in loader.training(examples, epoch, 1)] for epoch in range(15)]
    counts = np.bincount(np.concatenate([batch.pixels for batch in passes[0]]), minlength=200)
    assert set(counts[:4]) <= {24, 25, 26} and counts[4:].max() == 1 and counts.sum() == 200
    assert len({generator.random() for batch in passes[0] for generator in batch.generators}) == 200
    assert len({index for batches in passes for batch in batches for index in batch.pixels}) == 200


def test_frozen_layers_keep_their_weights_and_the_others_learn():
    stage = stage_with({"network.frozen_layers": 2, "training.weight_decay": 0.1})
    before = dict(trainer_of(stage).backbone.model.named_parameters())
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
    reversed_labels = Examples(samples.pictures, samples.keys, {"label": 1 - samples.targets["label"]})
    trainer = trainer_of(stage, pixels)
    learner = trainer.learner(build_task(stage))
    for _ in trainer.epochs([learner], samples, reversed_labels):
        pass
    learner.settle()
    losses = [epoch.validation_loss for epoch in learner.state.history]
    assert len(losses) == np.argmin(losses) + 3 < 30
    (logits,) = trainer.score([learner], samples, views=1)
    kept = torch.nn.functional.cross_entropy(logits, torch.from_numpy(reversed_labels.targets["label"]))
    assert kept.item() == pytest.approx(min(losses), abs=1e-5)


def test_dead_units_and_divergence_are_named():
    stage = stage_with({"network.dense": [8]})
    pixels, samples = data()
    trainer = trainer_of(stage, pixels)
    dead = trainer.learner(build_task(stage))
    dead.head.dense[0].bias.data.fill_(-1e4)
    list(trainer.epochs([dead], samples, samples))
    assert dead.state.outcome == "constant"

    (diverged,), _ = trained([stage_with({"training.optimizer": "sgd", "training.learning_rate": 1e30})])
    assert (diverged.state.outcome, diverged.epoch) == ("diverged", 1)


def test_the_mstl_recipe_starts_and_decays_as_keras_does():
    changes = {
        "training.optimizer": "adagrad",
        "training.schedule": "exponential",
        "training.learning_rate": 1e-3,
    }
    stage = stage_with(changes)
    learner = trainer_of(stage).learner(build_task(stage))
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


def weights_after_an_epoch(context, count, changes=None):
    (learner,), (logits,) = trained([stage_with(EXACT | (changes or {}))], context=context, count=count)
    return torch.cat(
        [value.flatten() for part in (learner.backbone, learner.head) for value in part.parameters()]
    ), logits


def as_worker(rank, folder):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    torch.save(
        [weights_after_an_epoch(DistributedContext(rank, 2), count) for count in (11, 9)],
        folder / f"{rank}.pt",
    )


def test_two_workers_make_the_same_update_as_one(tmp_path, monkeypatch):
    """With 11 samples the last batch splits 2 and 1; with 9, one worker is left without."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    multiprocessing.spawn(as_worker, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    for count, (weights, logits), (others, _) in zip((11, 9), first, second, strict=True):
        alone, alone_logits = weights_after_an_epoch(DistributedContext(), count)
        assert torch.equal(weights, others)
        torch.testing.assert_close(weights, alone, atol=1e-6, rtol=0)
        torch.testing.assert_close(logits, alone_logits, atol=1e-4, rtol=0)
    assert (first[0][0] - first[1][0]).abs().max() > 1e-4


def test_sgd_survives_a_first_step_that_loss_scaling_skips():
    stage = stage_with({"training.optimizer": "sgd"})
    learner = trainer_of(stage).learner(build_task(stage))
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


def test_accumulated_batches_make_the_update_of_one_large_batch():
    small = {"network.backbone": "test_resnet"}
    large, _ = weights_after_an_epoch(None, 21, small)
    accumulated, _ = weights_after_an_epoch(
        None, 21, small | {"training.batch_size": 2, "training.accumulate": 4}
    )
    torch.testing.assert_close(accumulated, large, atol=1e-6, rtol=0)
    assert (
        weights_after_an_epoch(None, 21, small | {"training.batch_size": 2})[0] - large
    ).abs().max() > 1e-4


def test_clipping_limits_a_steps_length():
    changes = {"network.backbone": "test_resnet", "training.learning_rate": 1, "training.clip_norm": 0.01}
    before, after = (weights_after_an_epoch(None, 8, changes | {"epochs": epochs})[0] for epochs in (0, 1))
    assert (after - before).norm().item() == pytest.approx(0.01, rel=1e-2)


def test_the_losses_agree_with_torchs_and_torchvisions():
    logits, labels = torch.randn(9, 2, generator=torch.Generator().manual_seed(0)), torch.arange(9) % 2
    expected = torchvision.ops.sigmoid_focal_loss(
        logits[:, 1] - logits[:, 0], labels.float(), alpha=-1, gamma=1.5
    )
    torch.testing.assert_close(focal(logits, labels, 1.5), expected)
    expected = torch.nn.functional.cross_entropy(logits, labels, reduction="none", label_smoothing=0.2)
    torch.testing.assert_close(smoothed(lambda *both: focal(*both, gamma=0), logits, labels, 0.2), expected)


class TwoCalls(Classification):
    def loss(self, network, inputs, targets):
        plain, mirrored = (network.head(network.backbone(each)) for each in (inputs, inputs.flip(-1)))
        self.gap = (plain - mirrored).abs().max()
        return {"loss": self.criterion(plain, targets)}


def test_a_subclass_inherits_no_accelerator_so_its_second_backbone_call_is_a_real_one():
    stage = stage_with({"network.frozen": True, "epochs": 1})
    task, (pixels, examples) = TwoCalls(stage, (1, 1), cross_entropy), data()
    trainer = trainer_of(stage, pixels, task=task)
    list(trainer.epochs([learner := trainer.learner(task)], examples, examples))
    assert not task.accelerators and task.gap > 0
    assert learner.state.history[0].train_accuracy is None


@pytest.mark.parametrize(("changes", "wanted"), [({}, True), ({"training.accumulate": 2}, False)])
def test_cuda_graphs_are_asked_for_only_without_accumulation(changes, wanted):
    with mock.patch.object(Compute, "fast_forward") as fast_forward:
        trainer_of(stage_with(changes))
    assert fast_forward.call_args.args[1] == wanted
