"""Checks a study's networks and puts their pretrained weights in the run folder, where workers find them."""

import logging
from collections.abc import Iterable

import timm
import torch

from mammo_ray.errors import UserError
from mammo_ray.networks.backbone import Backbone
from mammo_ray.networks.classifier import dump_weights
from mammo_ray.settings import Stage
from mammo_ray.studies.fit_store import FitStore, holds_weights
from mammo_ray.studies.plan import Fit


def check_networks(fits: Iterable[Fit]) -> None:
    shapes: dict[Stage, dict[str, torch.Size]] = {}
    for fit in fits:
        for stage in (each.stage for each in (*fit.ancestors, fit) if each.stage not in shapes):
            shapes[stage] = _weight_shapes(stage)
        if fit.parent and shapes[fit.parent.stage] != shapes[fit.stage]:
            raise UserError(
                f"{fit.stage.network.backbone} is built for one input size, but {fit.label} has "
                f"{fit.stage.input.size} and the stage before it {fit.parent.stage.input.size}. Make them equal."
            )


def fetch_pretrained(fits: Iterable[Fit], store: FitStore) -> None:
    for origin, stage in {fit.origin: fit.stage for fit in fits if fit.origin}.items():
        if not holds_weights(target := store.origin_weights(origin, "backbone")):
            target.write_bytes(dump_weights(_downloaded(stage)))


def _weight_shapes(stage: Stage) -> dict[str, torch.Size]:
    try:
        with torch.device("meta"):
            backbone = Backbone(stage.network, stage.input)
    except (RuntimeError, TypeError, AssertionError) as error:
        cause = (
            "it has no stochastic depth. Set network.drop_path to 0." if "drop_path" in str(error) else error
        )
        raise UserError(f"timm cannot build {stage.network.backbone} with these settings: {cause}") from error
    return {name: value.shape for name, value in backbone.state_dict().items()}


def _downloaded(stage: Stage) -> Backbone:
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    logging.getLogger(timm.__name__).setLevel(logging.ERROR)
    try:
        return Backbone(stage.network, stage.input, download=True)
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"Cannot get the weights of {stage.network.backbone} from huggingface.co ({type(error).__name__}). "
            "Check the name and the connection, or copy a Hugging Face cache that holds them to HF_HOME."
        ) from error
