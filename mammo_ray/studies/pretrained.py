"""Checks a study's networks and puts their initial weights in the run folder, where workers find them."""

from collections.abc import Iterable

import numpy as np
import torch

from mammo_ray.errors import UserError
from mammo_ray.networks.backbone import Backbone
from mammo_ray.networks.weights import dump_weights, load_checkpoint
from mammo_ray.plugins import failure_of, offering
from mammo_ray.settings import Stage
from mammo_ray.studies.checkpoints import quiet_hub, read_checkpoint
from mammo_ray.studies.fit_store import FitStore, holds_weights
from mammo_ray.studies.plan import Fit
from mammo_ray.tasks.task import NetworkParts


def check_networks(fits: Iterable[Fit]) -> None:
    shapes: dict[Stage, dict[str, torch.Size]] = {}
    for fit in fits:
        for each in (each for each in (*fit.ancestors, fit) if each.stage not in shapes):
            with torch.random.fork_rng([]):
                shapes[each.stage] = {
                    name: value.shape for name, value in _checked(each).state_dict().items()
                }
        if fit.parent and shapes[fit.parent.stage] != shapes[fit.stage]:
            raise UserError(
                f"{fit.stage.network.backbone} is built for one input size, but {fit.label} has "
                f"{fit.stage.input.size} and the stage before it {fit.parent.stage.input.size}. Make them equal."
            )


def fetch_pretrained(fits: Iterable[Fit], store: FitStore) -> None:
    for initial, fit in {fit.initial: fit for fit in fits if fit.initial}.items():
        if not holds_weights(target := store.initial_weights(initial, "backbone")):
            with torch.random.fork_rng([]):
                target.write_bytes(
                    dump_weights(_with_checkpoint(fit) if fit.stage.network.weights else _tagged(fit))
                )


def _checked(fit: Fit) -> Backbone:
    stage = fit.stage
    # This raises for a loss or class weights that the task cannot use.
    _ = fit.task().log_odds_bias
    if fit.initial and stage.network.weights:
        return _with_checkpoint(fit)
    if fit.plugins:
        return _tried(fit)
    try:
        with torch.device("meta"):
            return Backbone(stage.network, stage.input)
    except (RuntimeError, TypeError, AssertionError) as error:
        cause = (
            "it has no stochastic depth. Set network.drop_path to 0." if "drop_path" in str(error) else error
        )
        raise UserError(f"timm cannot build {stage.network.backbone} with these settings: {cause}") from error


def _tried(fit: Fit) -> Backbone:
    """One small step shows most mistakes in a plug-in, here and not in a worker's log."""
    stage, task, rows = fit.stage, fit.task(), fit.partition.rows[:2]
    try:
        backbone = Backbone(stage.network, stage.input, fit.plugins)
        network = NetworkParts(
            backbone.eval(), task.build_head(backbone.output_shape()).eval(), backbone.normalise
        )
        grey, targets = torch.rand(2, 1, *stage.input.prepared_shape), fit.partition.targets(rows)
        losses = task.loss(network, *task.augment(grey, targets, [np.random.default_rng(0)] * 2, network))[
            "loss"
        ]
        log_odds = task.log_odds(task.predict(network, grey, 1))
        if losses.shape != (2,) or log_odds.shape != (2,):
            raise ValueError("the loss and the log-odds must each hold one value for each sample")
    except UserError:
        raise
    except Exception as error:
        raise failure_of(fit.plugins, error) from error
    return backbone


def _with_checkpoint(fit: Fit) -> Backbone:
    network = fit.stage.network
    backbone = _tried(fit) if fit.plugins else Backbone(network, fit.stage.input)
    load_checkpoint(
        backbone.model, read_checkpoint(str(network.weights)), str(network.weights), network.weights_prefix
    )
    return backbone


def _tagged(fit: Fit) -> Backbone:
    network = fit.stage.network
    if offering(fit.plugins, "network", network.backbone):
        raise UserError(
            f"The plug-in's network {network.backbone} needs network.weights, or network.pretrained: false."
        )
    try:
        with quiet_hub():
            return Backbone(network, fit.stage.input, download=True)
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"Cannot get the weights of {network.backbone} from huggingface.co ({type(error).__name__}). "
            "Check the name and the connection, or copy a Hugging Face cache that holds them to HF_HOME."
        ) from error
