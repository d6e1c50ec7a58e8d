"""The CUDA path. None of it needs Ray, so it runs on any machine with a card."""

import numpy as np
import pytest
import torch
from test_trainer import data, stage_with, trainer_of

import mammo_ray
from mammo_ray.imaging.picture import Picture
from mammo_ray.inference.explain import saliency
from mammo_ray.inference.export import export_onnx
from mammo_ray.storage import Location
from mammo_ray.tasks.registry import build_task
from mammo_ray.training.cuda_graphs import CudaGraphRunner
from mammo_ray.training.device import Compute

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
CARD = torch.device("cuda", 0)
# Plain SGD, because Adam would magnify rounding in gradients that are nearly zero.
RANDOM = {
    "network.dropout": 0.3,
    "network.drop_path": 0.2,
    "training.optimizer": "sgd",
    "training.learning_rate": 0.002,
}


def trained(stages, dtype=torch.float32, eager=False, stop_epoch=None, checkpoint=None):
    pixels, samples = data()
    compute = Compute(CARD, dtype)
    trainer = trainer_of(stages[0], pixels, compute=compute)
    if eager:
        trainer.forward = trainer.backbone
    learners = [trainer.learner(build_task(stage)) for stage in stages]
    if checkpoint:
        learners[0].restore(checkpoint)
    with compute.exact():
        list(trainer.epochs(learners, samples, samples, stop_epoch))
    return learners, torch.stack(trainer.score(learners, samples, views=2))


@pytest.mark.parametrize("backbone", ["test_resnet", "test_convnext", "test_efficientnet", "test_vit"])
def test_replayed_and_resumed_fits_equal_an_eager_one(backbone):
    stages = [stage_with(RANDOM | {"network.backbone": backbone})]
    (paused,), early = trained(stages, stop_epoch=1)
    _, eager = trained(stages, eager=True)
    torch.testing.assert_close(trained(stages)[1], eager, atol=2e-3, rtol=0)
    torch.testing.assert_close(trained(stages, checkpoint=paused.checkpoint())[1], eager, atol=2e-3, rtol=0)
    assert (early - eager).abs().max() > 0.01


def test_heads_on_a_replayed_frozen_backbone_equal_eager_ones():
    frozen = RANDOM | {"network.frozen": True, "network.pooling": "flatten", "training.keep": "best"}
    stages = [stage_with(frozen), stage_with(frozen | {"network.attention": "both"})]
    torch.testing.assert_close(trained(stages)[1], trained(stages, eager=True)[1], atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("optimizer", ["adagrad", "adam", "adamw", "sgd"])
def test_sixteen_bits_learn_with_every_optimiser(dtype, optimizer):
    stage = stage_with({"training.optimizer": optimizer, "training.learning_rate": 0.01, "epochs": 20})
    (learner,), _ = trained([stage], dtype)
    history = learner.state.history
    assert history[-1].train_loss < 0.7 * history[0].train_loss


@pytest.mark.parametrize("optimizer", ["adagrad", "adamw"])
def test_a_step_never_waits_for_the_card(optimizer):
    stage = stage_with({"training.optimizer": optimizer, "augment.intensity": 0.1})
    pixels, samples = data(count=40)
    trainer = trainer_of(stage, pixels, compute=Compute.choose(CARD, "auto"))
    learners, batches = [trainer.learner(build_task(stage))], trainer._batches.training(samples, 0, 2)
    trainer.step(learners, next(batches), 5)
    torch.cuda.set_sync_debug_mode("error")
    try:
        totals = [trainer.step(learners, batch, 5) for batch in batches]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cat(totals).isfinite().all()


def test_a_network_that_waits_for_the_host_runs_eagerly():
    layer = torch.nn.Linear(2, 2).to(CARD)
    replay = CudaGraphRunner(layer, lambda values: layer(values) * values.max().item())
    for scale in (1.0, 3.0):
        values = torch.full((1, 2), scale, device=CARD)
        torch.testing.assert_close(replay(values), layer(values) * scale)


def test_a_study_trains_and_its_model_scores_explains_and_exports(
    run_here, phantom_data, phantom_manifest, tiny, tmp_path
):
    changes = tiny | {"epochs": 3, "max_folds": 1, "resources.device": "gpu"}
    run = run_here("mstl", phantom_data, tmp_path / "run", changes | {"network.dense": []})
    model = mammo_ray.load_model(run.path / "models/mstl/fold-0")
    scores = model.predict(phantom_manifest).set_index("sample_id")["score"]
    tested = run.predictions.query("arm == 'mstl' and role == 'test'")
    assert model.compute.device.type == "cuda"
    np.testing.assert_allclose(scores[tested["sample_id"]], tested["score"], atol=1e-4)
    picture = Picture(data()[0][1], None, None, None)
    assert all(np.isfinite(values).all() for values in saliency(model, picture).values())
    before = model.score([picture])
    export_onnx(model, Location.of(tmp_path / "model.onnx"))
    np.testing.assert_allclose(model.score([picture]), before, atol=1e-6)
