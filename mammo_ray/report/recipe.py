"""An arm's settings in sentences, for the methods section."""

from mammo_ray.report.wording import SPLIT_NAMES, counted, listed
from mammo_ray.settings import Arm, Augment, EpochSize, Input, Network, Range, Stage, Training

_OPTIMISERS = {"adagrad": "Adagrad", "adam": "Adam", "adamw": "AdamW", "sgd": "SGD"}
_ATTENTION = {"channel": "channel attention", "spatial": "spatial attention", "both": "CBAM attention"}
_ACTIVATIONS = {"relu": "ReLU", "leaky_relu": "leaky ReLU"}
_POOLING = {
    "average": "global average pooling",
    "max": "global max pooling",
    "flatten": "flattening",
    "pyramid": "spatial pyramid pooling",
}


def stage_sentences(stage: Stage, start: str) -> dict[str, str]:
    """A sentence on each aspect, so that two stages can be told apart by those that differ."""
    views = f"Scores were averaged over {stage.test_views} flips and turns."
    return {
        "input": _input(stage.input, stage.data),
        "augmentation": _augment(stage.augment),
        "network": _network(stage.network, start)
        + (
            ""
            if stage.task == "classification"
            else f" The plug-in's task {stage.task} may have replaced these."
        ),
        "training": _training(stage.training),
        "scoring": views if stage.test_views > 1 else "Test pictures were not flipped or turned.",
    }


def arm_sentences(arm: Arm) -> list[str]:
    """What an arm does beyond its stages."""
    sentences = []
    if arm.ensemble:
        members = [
            listed([f"{key} {value}" for key, value in m.items()]) or "unchanged" for m in arm.ensemble
        ]
        sentences.append(
            f"The last stage was trained as {counted(len(members), 'member')} ({'; '.join(members)}), whose "
            "log-odds were averaged before calibration."
        )
    if arm.search:
        ranges = listed([f"{key} ({_range(values)})" for key, values in arm.search.space.items()])
        sentences.append(
            f"Within each fold, and on its validation patients only, successive halving chose among "
            f"{arm.search.trials} draws of {ranges}; the chosen values replace those above."
        )
    if arm.leak:
        shuffled = "Labels were permuted between patients. " if arm.leak.shuffle_labels else ""
        sentences.append(
            f"{shuffled}Each sample was made into {arm.leak.copies} fixed augmented copies, which were then "
            f"split by {SPLIT_NAMES[arm.leak.split_by]}."
        )
    return sentences


def _input(settings: Input, data: str) -> str:
    side = (
        f"{settings.window_mm:g} mm" if settings.window_mm else f"{settings.context:g} times its longer side"
    )
    subject = {
        "roi": f"a square on each lesion, of {side}",
        "image": "the whole breast",
        "cell": "a patch around each group of cells",
    }[settings.unit]
    steps = [
        settings.window_pixels and f"resampled to {settings.window_pixels} pixels",
        settings.clahe_clip
        and f"equalised by CLAHE (clip limit {settings.clahe_clip:g}, {settings.clahe_tiles} tiles a side)",
        f"resized to {settings.size} pixels a side"
        if isinstance(settings.size, int)
        else "turned to face right and fitted in its own proportions into {} x {} pixels".format(
            *settings.size
        ),
        "standardised on its own"
        if settings.normalise == "sample"
        else "scaled by the backbone's statistics",
    ]
    source = "" if data in ("mammograms", "cells") else f", from {data}"
    return f"The input was {subject}{source}, {_those_in_use(steps)}."


def _augment(settings: Augment) -> str:
    changes = [
        settings.rotation and f"rotation (up to {settings.rotation:g} degrees)",
        settings.shift and f"shifts ({settings.shift:.0%} of the side)",
        settings.zoom and f"zoom ({settings.zoom:.0%}{'' if settings.keep_aspect else ' on each axis'})",
        settings.shear and f"shear ({settings.shear:g} degrees)",
        settings.flip_horizontal and "horizontal flips",
        settings.flip_vertical and "vertical flips",
        settings.intensity and f"changes of gain and offset ({settings.intensity:g})",
    ]
    return (
        f"Training pictures were augmented by {_those_in_use(changes)}."
        if any(changes)
        else "There was no augmentation."
    )


def _network(settings: Network, start: str) -> str:
    state = "frozen" if settings.frozen else "trained throughout"
    if settings.frozen_layers and not settings.frozen:
        state = f"trained except for its first {counted(settings.frozen_layers, 'layer')}"
    if settings.updates_batch_norm == settings.frozen:
        state += f", with batch-norm statistics {'updated' if settings.updates_batch_norm else 'fixed'}"
    depth = f", stochastic depth {settings.drop_path:g}" if settings.drop_path else ""
    reduction = f" (reduction {settings.attention_reduction})" if settings.attention != "spatial" else ""
    layers = [
        settings.attention != "none" and _ATTENTION[settings.attention] + reduction,
        _POOLING[settings.pooling],
        settings.dropout and f"dropout of {settings.dropout:g}",
        settings.dense
        and f"dense {_ACTIVATIONS[settings.activation]} layers ({', '.join(map(str, settings.dense))})",
        f"a {settings.output} output",
    ]
    return (
        f"The network was {settings.backbone} ({start}, {state}{depth}), followed by {_those_in_use(layers)}."
    )


def _training(settings: Training) -> str:
    if settings.epochs == 0:
        return "No weights were trained."
    schedule = {
        "constant": "",
        "exponential": f"decay by {settings.decay_rate:g} each epoch",
        "cosine": "cosine decay",
    }[settings.schedule]
    details = [
        f"learning rate {settings.learning_rate:g}",
        settings.optimizer == "sgd" and f"momentum {settings.momentum:g}",
        settings.warmup and f"warm-up over {settings.warmup:.0%} of the steps",
        schedule,
        settings.layer_decay < 1 and f"layer decay {settings.layer_decay:g}",
        settings.weight_decay and f"weight decay {settings.weight_decay:g}",
        settings.l2 and f"an L2 penalty of {settings.l2:g} on the first dense layer",
        settings.label_smoothing and f"label smoothing {settings.label_smoothing:g}",
        settings.loss != "cross_entropy" and f"{settings.loss} loss",
        settings.loss == "focal" and f"gamma {settings.focal_gamma:g}",
        settings.class_weights == "balanced" and "balanced class weights",
        isinstance(settings.class_weights, tuple)
        and f"class weights {':'.join(map('{:g}'.format, settings.class_weights))}",
        settings.sampling == "balanced" and "balanced sampling",
        settings.accumulate > 1 and f"gradients accumulated over {settings.accumulate} batches",
        settings.clip_norm and f"gradients clipped to a norm of {settings.clip_norm:g}",
    ]
    length = counted(settings.epochs, "epoch")
    if isinstance(settings.passes, EpochSize):
        length += f" of {settings.passes.samples:,} freshly augmented samples"
    elif settings.passes > 1:
        length += f" of {settings.passes} passes"
    if settings.patience:
        length = f"at most {length}, stopping after {settings.patience} without a lower validation loss"
    kept = "last weights" if settings.keep == "last" else "weights with the lowest validation loss"
    return (
        f"It was trained with {_OPTIMISERS[settings.optimizer]} ({_those_in_use(details)}) in batches of "
        f"{settings.batch_size} for {length}, and the {kept} were kept."
    )


def _range(values: Range) -> str:
    return ", ".join(map(str, values.choices)) if values.choices else f"{values.low:g} to {values.high:g}"


def _those_in_use(phrases: list) -> str:
    """Each phrase stands behind `setting and ...`, so an unused setting leaves something false."""
    return listed([phrase for phrase in phrases if phrase])
