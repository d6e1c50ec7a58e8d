import numpy as np
import pytest
import timm
import torch
from scipy.signal import correlate2d
from scipy.special import expit

from mammo_ray.networks.attention import build_attention
from mammo_ray.networks.backbone import Backbone
from mammo_ray.networks.head import POOLINGS, Head
from mammo_ray.settings import Input, Network
from mammo_ray.studies.loading import changed_stage, load_study, preset_names
from mammo_ray.tasks.registry import build_task
from mammo_ray.training.batches import Batch
from mammo_ray.training.device import Compute
from mammo_ray.training.distributed import DistributedContext
from mammo_ray.training.trainer import Trainer


def test_cbam_follows_the_papers_equations():
    torch.manual_seed(0)
    cbam = build_attention(Network(attention="both", attention_reduction=4), channels=16)
    features = torch.randn(1, 16, 7, 7)
    w0, b0, w1, b1, kernel, bias = (value.detach().numpy() for value in cbam.parameters())

    def mlp(vector):
        return w1 @ np.maximum(w0 @ vector + b0, 0) + b1

    f = features[0].numpy()
    refined = f * expit(mlp(f.mean((1, 2))) + mlp(f.max((1, 2))))[:, None, None]
    pooled = refined.mean(0), refined.max(0)
    spatial = expit(
        sum(correlate2d(p, k, mode="same") for p, k in zip(pooled, kernel[0], strict=True)) + bias
    )
    np.testing.assert_allclose(cbam(features)[0].detach(), refined * spatial, atol=1e-5)


@pytest.mark.parametrize("side", [2, 7, 8])
def test_pyramid_is_adaptive_max_pooling(side):
    features = torch.randn(2, 3, side, side)
    levels = [
        torch.nn.functional.adaptive_max_pool2d(features, n).permute(0, 2, 3, 1).flatten(1) for n in (1, 2, 4)
    ]
    assert torch.equal(POOLINGS["pyramid"](features), torch.cat(levels, dim=1))


def test_the_papers_heads_have_their_stated_layers():
    mstl = load_study("mstl").arms["mstl"].stages[-1].network
    head = Head(mstl, torch.Size([1408, 1, 1]), classes=2)
    assert [tuple(layer.weight.shape) for layer in head.dense] == [(1024, 1408), (8, 1024), (8, 8), (2, 8)]
    cbam = load_study("cbam").arms["both"].stages[-1]
    with torch.device("meta"):
        head = Head(cbam.network, torch.Size([2048, 7, 7]), classes=2)
    assert [layer.out_features for layer in head.dense] == [256, 128, 2]
    assert head.dense[0].in_features == 7 * 7 * 2048


def preset_stages():
    """One for each pairing of backbone, head and optimiser."""
    stages = {}
    for name in preset_names():
        for arm in load_study(name).arms.values():
            members = [changed_stage(arm.stages[-1], changes) for changes in arm.ensemble]
            for stage in (*arm.stages[:-1], *(members or arm.stages[-1:])):
                if stage.input.unit != "cell" or stage.training.optimizer == "adagrad":
                    stages.setdefault((stage.network, stage.training.optimizer), (name, stage))
    return [pytest.param(stage, id=f"{name}-{stage.network.backbone}") for name, stage in stages.values()]


@pytest.mark.parametrize("stage", preset_stages())
def test_every_preset_network_takes_a_step(stage):
    size = 84 if "inception" in stage.network.backbone else 56
    stage = changed_stage(stage, {"input.size": size, "training.warmup": 0, "training.l2": 0})
    trainer = Trainer(
        build_task(stage), 0, None, Compute.choose(torch.device("cpu"), "auto"), DistributedContext()
    )
    learner = trainer.learner(build_task(stage))
    trainer.backbone.train()
    watched = [learner.head.dense[-1].weight, *list(trainer.backbone.parameters())[-2:]]
    before = [value.detach().clone() for value in watched]
    generator = np.random.default_rng(0)
    pixels = generator.integers(0, 65535, (4, *stage.input.prepared_shape), np.uint16)
    batch = Batch(pixels, {"label": np.array([0, 1, 1, 1])}, [generator] * 4, 1 / 4)

    # From an output layer of zeros, the first step reaches only that layer.
    for _ in range(1 + stage.network.zero_output):
        totals = trainer.step([learner], [batch], steps_per_epoch=1)

    assert totals.isfinite().all()
    moved = [not torch.equal(old, new) for old, new in zip(before, watched, strict=True)]
    assert moved[0]
    assert any(moved[1:]) != stage.network.frozen


@pytest.mark.parametrize(
    ("settings", "changes"),
    [({}, True), ({"frozen": True}, False), ({"frozen": True, "train_batch_norm": True}, True)],
)
def test_batch_norm_statistics_follow_the_switch(settings, changes):
    backbone = Backbone(Network(backbone="test_resnet", pretrained=False, **settings), Input(size=32)).train()
    backbone(torch.rand(4, 3, 32, 32))
    assert bool(backbone.model.bn1.running_mean.any()) == changes


@pytest.mark.parametrize(
    "name",
    [
        *("vit_small_patch16_dinov3", "vit_base_patch16_siglip_224", "vit_wee_patch16_reg1_gap_256"),
        *(
            "deit_tiny_distilled_patch16_224",
            "swin_tiny_patch4_window7_224",
            "densenet121",
            "mobilenetv3_large_100",
        ),
    ],
)
def test_backbones_of_other_families_give_a_map_and_keep_the_layers_that_their_weights_fill(name):
    with torch.device("meta"):
        backbone = Backbone(Network(backbone=name, pretrained=False, attention="both"), Input(size=224))
        assert (
            backbone.model.state_dict().keys() == timm.create_model(name, num_classes=0).state_dict().keys()
        )
        assert backbone.output_shape()[1:] in {(7, 7), (14, 14)}


@pytest.mark.parametrize("preset", ["mstl-robustness", "mstl-vs-conventional", "mstl-vs-patch"])
def test_no_head_under_adam_dies_when_its_eight_units_are_driven_negative(preset):
    stages = [arm.stages[-1] for arm in load_study(preset).arms.values()]
    narrow = [stage for stage in stages if 8 in stage.network.dense and stage.training.optimizer == "adam"]
    assert narrow
    for stage in narrow:
        head = Head(stage.network, torch.Size([32, 1, 1]), classes=2).eval()
        torch.nn.init.constant_(head.dense[1].bias, -100)
        assert head(torch.rand(4, 32, 1, 1))[:, 1].std() > 1e-4
