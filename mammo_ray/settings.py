"""The typed settings tree. Each field's docstring is its entry in the settings reference."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    field_validator,
    model_validator,
)

Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]*$", max_length=60)]
Unit = Literal["image", "roi", "cell"]
Side = Annotated[int, Field(ge=16, le=2560)]
Scheme = Literal["patient", "image", "copy"]
HUB = "hf-hub:"


def _absolute(file: str) -> str:
    """So that a saved study runs from any folder."""
    return file if file.startswith(HUB) or "://" in file else str(Path(file).expanduser().absolute())


def _absolute_if_file(plugin: str) -> str:
    return _absolute(plugin) if plugin.endswith(".py") else plugin


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
    )


class Input(Settings):
    """How a stored picture becomes a network's input. Training and prediction share it."""

    unit: Unit = "roi"
    """What one sample is: a lesion (`roi`), a whole breast (`image`) or a `cell` patch."""
    size: Side | tuple[Side, Side] = 224
    """The side of a square input in pixels, to which the picture is stretched. For whole breasts, `[height,
    width]` instead keeps the breast's proportions, turns its chest wall to the left and pads it with black."""
    context: float = Field(1.6, gt=0, le=3)
    """Side of a lesion's window, as a multiple of the lesion's longer side."""
    window_mm: float | None = Field(None, gt=0, le=64)
    """A fixed side for the lesion's window in place of `context`. Needs pixel spacing."""
    window_pixels: int | None = Field(None, ge=16, le=1024)
    """Resample the window to this many pixels before resizing it to `size`."""
    surround: float = Field(1.0, ge=1, le=2)
    """Keep this multiple of a lesion's window, so that augmentation turns real tissue into view.
    With it, a window spans at most 4 times the lesion, or 64 mm."""
    clahe_clip: float | None = Field(None, gt=0)
    """Clip limit of CLAHE; none leaves the contrast alone."""
    clahe_tiles: int = Field(8, ge=1, le=32)
    """CLAHE tiles along each side."""
    normalise: Literal["imagenet", "sample"] = "imagenet"
    """Scale by the backbone's own statistics, or give each sample mean 0 and deviation 1."""

    @property
    def shape(self) -> tuple[int, int]:
        """Height and width of what the network sees."""
        return self.size if isinstance(self.size, tuple) else (self.size, self.size)

    @property
    def prepared_shape(self) -> tuple[int, int]:
        """With the surround, in whole pixels on each side, so that the window is an exact centre crop."""
        height, width = (side + 2 * round(side * (self.surround - 1) / 2) for side in self.shape)
        return height, width

    @model_validator(mode="after")
    def _windows_are_for_lesions(self) -> Self:
        if self.unit != "image" and isinstance(self.size, tuple):
            raise ValueError(f"a size of [height, width] needs unit: image, not {self.unit}. Give one number")
        if self.unit != "roi" and (self.window_mm or self.window_pixels or self.surround != 1):
            raise ValueError(f"window_mm, window_pixels and surround need unit: roi, not {self.unit}")
        if (self.window_mm * self.surround > 64) if self.window_mm else (self.context * self.surround > 4):
            raise ValueError("with its surround, a window may span at most 4 times the lesion, or 64 mm")
        return self


class Augment(Settings):
    """Random changes to training samples, drawn from the seed, the epoch and the sample."""

    rotation: float = Field(0, ge=0, le=180)
    """Largest rotation either way, in degrees."""
    shift: float = Field(0, ge=0, le=0.5)
    """Largest shift along each axis, as a fraction of the side."""
    zoom: float = Field(0, ge=0, lt=1)
    """Each axis is scaled by a factor within 1 - zoom and 1 + zoom."""
    keep_aspect: bool = False
    """Zoom both axes by one factor."""
    shear: float = Field(0, ge=0, le=45)
    """Largest shear either way, in degrees."""
    flip_horizontal: bool = False
    """Mirror half of the samples left to right."""
    flip_vertical: bool = False
    """Mirror half of the samples top to bottom."""
    intensity: float = Field(0, ge=0, lt=1)
    """Largest change of gain and of offset, after normalisation."""


class Network(Settings):
    """A backbone, optional attention on its last map, and a head."""

    backbone: str = "resnet18.tv_in1k"
    """A timm model with its weight tag, or a plug-in's network. With `weights` it needs no tag."""
    weights: Annotated[str | None, BeforeValidator(lambda file: file and _absolute(str(file)))] = None
    """Start an arm's first stage from this safetensors file or torch checkpoint, local or in a bucket, or from
    `hf-hub:OWNER/MODEL`, which may end in `/FILE`."""
    weights_prefix: str | None = None
    """Where in `weights` the backbone lies, such as `model_ema`. Needed only if they hold it twice."""
    pretrained: bool = True
    """Start an arm's first stage from the tag's weights. False starts it from random ones."""
    frozen: bool = False
    """Train only the attention and the head."""
    frozen_layers: int = Field(0, ge=0)
    """Keep the weights of the backbone's first layers, the stem being one and each block another. They work
    on the largest maps, so this saves much time."""
    train_batch_norm: bool | None = None
    """Update batch-norm statistics. By default they follow `frozen`."""
    drop_path: float = Field(0, ge=0, lt=1)
    """Stochastic depth."""
    attention: Literal["none", "channel", "spatial", "both"] = "none"
    """CBAM, or one half of it."""
    attention_reduction: int = Field(16, ge=1)
    """Narrowing of the channel attention's hidden layer."""
    pooling: Literal["average", "max", "flatten", "pyramid"] = "average"
    """How the last map becomes a vector. `pyramid` is spatial pyramid pooling over 1, 2 and 4 cells."""
    dropout: float = Field(0, ge=0, lt=1)
    """Dropout after pooling."""
    dense: tuple[Annotated[int, Field(ge=1)], ...] = ()
    """Widths of the hidden layers."""
    activation: Literal["relu", "leaky_relu"] = "relu"
    """Of the hidden layers. A leaky ReLU keeps a tenth of a negative input, so its units cannot die."""
    output: Literal["softmax", "sigmoid"] = "softmax"
    """One output for each class, or a single one for malignancy."""
    zero_output: bool = False
    """Start the output layer at zero, so that a random head's errors do not disturb the backbone."""

    @property
    def updates_batch_norm(self) -> bool:
        return not self.frozen if self.train_batch_norm is None else self.train_batch_norm

    @property
    def fixed_backbone(self) -> bool:
        """Nothing in the backbone changes, so fits can share its forward pass."""
        return self.frozen and not self.updates_batch_norm

    @property
    def needs_map(self) -> bool:
        return self.attention != "none" or self.pooling != "average"

    @model_validator(mode="after")
    def _weights_are_pinned(self) -> Self:
        if self.pretrained and not self.weights and "." not in self.backbone:
            raise ValueError(
                f"backbone {self.backbone!r} needs its weight tag, as in resnet50.tv_in1k, or network.weights, "
                "or network.pretrained: false"
            )
        if self.weights_prefix is not None and not self.weights:
            raise ValueError("weights_prefix needs weights")
        return self


class EpochSize(Settings):
    """An epoch of one length, whatever the dataset's size."""

    samples: int = Field(ge=1)
    """Samples in each epoch, rounded up to whole steps. The passes over the data run on from epoch to epoch."""


class Training(Settings):
    """The optimiser, its schedule, and which epoch's weights are kept."""

    epochs: int = Field(10, ge=0)
    """Most epochs. With 0 and `start_from`, a saved model is only recalibrated."""
    passes: Annotated[int, Field(ge=1)] | EpochSize = 1
    """Freshly augmented passes over the data in each epoch, or `{samples: N}` for as many as give N samples."""
    batch_size: int = Field(32, ge=2)
    """Samples in a batch, summed over all workers."""
    accumulate: int = Field(1, ge=1)
    """Batches whose gradients are averaged for each optimiser step."""
    loss: str = "cross_entropy"
    """`cross_entropy`, `focal`, or a plug-in's loss."""
    focal_gamma: float = Field(2, ge=0)
    """For `focal`: how much less a sample counts once it is classified well."""
    class_weights: Literal["balanced"] | tuple[Annotated[float, Field(gt=0)], ...] | None = None
    """The loss's weight for each class, benign first. `balanced` gives every class the same total."""
    sampling: Literal["shuffle", "balanced"] = "shuffle"
    """`shuffle` draws each sample once in a pass. `balanced` draws as many samples, but equally from each class."""
    clip_norm: float | None = Field(None, gt=0)
    """Scale each step's gradients down to this norm."""
    optimizer: Literal["adagrad", "adam", "adamw", "sgd"] = "adamw"
    """Adagrad starts its accumulator at 0.1, as Keras does."""
    learning_rate: float = Field(1e-4, gt=0)
    """The peak rate."""
    momentum: float = Field(0.96, ge=0, lt=1)
    """For SGD."""
    weight_decay: float = Field(0, ge=0)
    """On weight matrices and kernels, not on biases and norms."""
    l2: float = Field(0, ge=0)
    """Penalty on the squared weights of the head's first dense layer."""
    layer_decay: float = Field(1, gt=0, le=1)
    """Each backbone layer learns at this multiple of the rate of the layer above."""
    schedule: Literal["constant", "exponential", "cosine"] = "constant"
    """How the rate falls."""
    decay_rate: float = Field(0.96, gt=0, le=1)
    """For `exponential`: the factor for each epoch."""
    warmup: float = Field(0, ge=0, lt=1)
    """Fraction of all steps over which the rate first rises."""
    label_smoothing: float = Field(0, ge=0, lt=1)
    """Share of each target spread evenly over the classes."""
    keep: Literal["last", "best"] = "last"
    """Keep the last epoch's weights, or those with the lowest validation loss."""
    patience: int | None = Field(None, ge=1)
    """Stop after this many epochs without a lower validation loss."""
    precision: Literal["auto", "float32"] = "auto"
    """`auto` trains in 16 bits where the device gains from it."""

    @property
    def step_size(self) -> int:
        return self.batch_size * self.accumulate

    def steps_per_epoch(self, steps_per_pass: int) -> int:
        if isinstance(self.passes, EpochSize):
            return math.ceil(self.passes.samples / self.step_size)
        return self.passes * steps_per_pass


class Stage(Settings):
    """A dataset, a preparation, a network and a recipe. It starts from the backbone of the stage before."""

    name: Name = "mammograms"
    """Shown in trial names and the report."""
    data: Name = "mammograms"
    """The name given with `--data`."""
    task: str = "classification"
    """What is learnt: `classification`, or a plug-in's task."""
    input: Input = Input()
    augment: Augment = Augment()
    network: Network = Network()
    training: Training = Training()
    test_views: Literal[1, 2, 4, 8] = 1
    """Flips and quarter turns averaged when scoring."""

    @model_validator(mode="after")
    def _only_squares_turn(self) -> Self:
        if self.test_views == 8 and len(set(self.input.shape)) > 1:
            raise ValueError("test_views: 8 has quarter turns, which need a square input. Use 4")
        return self


class Range(Settings):
    """Values that a search may try: `choices`, or any number from `low` to `high`."""

    choices: tuple[Any, ...] = ()
    """The values to draw from."""
    low: float | None = None
    """The smallest value."""
    high: float | None = None
    """The largest value."""
    log: bool = False
    """Draw evenly in the logarithm."""

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if self.choices and self.low is None and self.high is None:
            return self
        if self.choices or self.low is None or self.high is None or self.low >= self.high:
            raise ValueError("give either choices, or low and a larger high")
        if self.log and self.low <= 0:
            raise ValueError("a log range must start above 0")
        return self


class Search(Settings):
    """Successive halving over the last stage's settings, within each fold, on its validation patients."""

    space: dict[str, Range] = Field(min_length=1)
    """Ranges by dotted stage key, such as `training.learning_rate`."""
    trials: int = Field(8, ge=2, le=256)
    """Candidates drawn. Each fold tries the same ones."""
    reduction: int = Field(2, ge=2)
    """One in this many candidates goes on at each rung."""


class Leak(Settings):
    """A deliberate fault, to measure what it does to an AUC. Such an arm is marked and yields no model."""

    split_by: Scheme = "patient"
    """What is kept on one side: the `patient`, only the `image`, or only each augmented `copy`."""
    copies: int = Field(6, ge=1, le=72)
    """Fixed augmented copies made of each sample before the split."""
    shuffle_labels: bool = False
    """Permute labels between patients first, which leaves nothing real to learn."""


class Arm(Settings):
    """A chain of stages. The last one is tested."""

    stages: tuple[Stage, ...] = Field(min_length=1)
    ensemble: tuple[dict[str, Any], ...] = ()
    """Members whose log-odds are averaged, each given as dotted changes to the last stage."""
    search: Search | None = None
    leak: Leak | None = None


class Split(Settings):
    """How patients are divided. All arms share the folds."""

    method: Literal["auto", "kfold", "column", "group"] = "auto"
    """Stratified folds; the manifest's `split` column; or one fold for each value of `group_by`. `auto` follows
    the column if it marks test patients, and is `kfold` otherwise."""
    folds: int = Field(5, ge=2, le=100)
    """Parts for `kfold`. Each is the test set of one fold."""
    repeats: int | None = Field(None, ge=1)
    """Use only this many of the parts as test sets: 5 of 10 gives five disjoint 81:9:10 repeats."""
    validation: float = Field(0.1, gt=0, le=0.5)
    """Share of the patients outside the test set that validate."""
    group_by: str | None = None
    """For `group`: a kept column such as `site`, or `dataset`."""
    seed: int = Field(0, ge=0)
    """Decides who falls in which part."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.method == "group") != (self.group_by is not None):
            raise ValueError("method: group and group_by go together")
        if self.repeats and self.repeats > self.folds:
            raise ValueError(f"repeats ({self.repeats}) cannot exceed folds ({self.folds})")
        return self


class Evaluation(Settings):
    """What is measured once the fits have ended. Changing it retrains nothing."""

    comparisons: tuple[tuple[Name, Name], ...] = ()
    """Pairs of arms, each tested as the first minus the second. Holm's correction covers these."""
    threshold: Annotated[float, Field(gt=0, lt=1)] | Literal["youden", "sensitivity"] = "youden"
    """A fixed cut, or a rule applied to validation patients."""
    target_sensitivity: float = Field(0.9, gt=0, lt=1)
    """For `threshold: sensitivity`."""
    subgroups: tuple[str, ...] | None = None
    """Columns to break results down by. By default, every column with 2 to 12 values."""
    reference: str | None = None
    """An ordered column, such as `birads`, to compare every arm with."""
    resamples: int = Field(2000, ge=100, le=100_000)
    """Bootstrap draws."""


class Resources(Settings):
    """Where and how wide the study runs. Changing it retrains nothing, except as said under `workers`."""

    device: Literal["auto", "cpu", "gpu"] = "auto"
    """`auto` takes GPUs if the machine has them or the cluster can add them."""
    workers: int = Field(1, ge=1)
    """Workers for each fit. On CPUs each keeps its own batch-norm statistics, so changing this retrains the fit."""
    threads: int | None = Field(None, ge=1)
    """CPU threads for each worker. By default the cores are shared among up to four fits."""
    fits_per_gpu: int = Field(1, ge=1, le=16)
    """Fits that share one card. Needs `workers: 1`."""
    max_concurrent_fits: int | None = Field(None, ge=1)
    """The cost control. By default one for each share of a GPU; on CPUs or an autoscaling cluster, at most 4."""
    compile: bool = False
    """Compile the backbone. Each fit first waits for the compiler, which only a long fit repays."""
    dashboard: bool = False
    """Start Ray's dashboard for a run on this machine, on loopback and behind a token."""
    checkpoint_seconds: float | None = Field(None, ge=0)
    """Save at the end of an epoch when this long has passed since the last save. By default 60, and in
    proportion more above 10 million trained weights."""
    retries: int = Field(3, ge=0)
    """Restarts of a fit after a lost worker, a lost node or an error."""
    wait_minutes: float = Field(30, gt=0)
    """Give up when no machine has come, or a fit has made no step, for this long."""

    @model_validator(mode="after")
    def _cards_are_not_shared_within_a_fit(self) -> Self:
        if self.workers > 1 and self.fits_per_gpu > 1:
            raise ValueError(
                "workers and fits_per_gpu cannot both exceed 1: NCCL needs a card for each worker"
            )
        return self


class Tracking(Settings):
    """Experiment trackers. They get each trial's settings and figures, never ids or pixels."""

    mlflow: str | None = None
    """An MLflow tracking URI, such as `http://localhost:5000`. The experiment takes the study's name."""
    wandb: str | None = None
    """A Weights & Biases project. The key comes from `wandb login` or `WANDB_API_KEY`."""

    @model_validator(mode="after")
    def _holds_no_password(self) -> Self:
        if self.mlflow and urlsplit(self.mlflow).password:
            raise ValueError(
                "the mlflow URI would put its password in the run folder. Give it as MLFLOW_TRACKING_PASSWORD"
            )
        return self


class Study(Settings):
    """Data, a split protocol and the arms to compare."""

    name: str = Field("study", min_length=1, max_length=100)
    """The report's title."""
    description: str = ""
    """A sentence for the report."""
    data: dict[Name, tuple[str, ...]] = {}
    """Datasets by name, as `--data` gives them. Several under one name are mixed."""
    plugins: tuple[Annotated[str, AfterValidator(_absolute_if_file)], ...] = ()
    """Python files or modules that register networks, losses or tasks. They are run, so list only what you trust."""
    arms: dict[Name, Arm] = Field(min_length=1)
    normal_images: Literal["leave_out", "negative"] = "leave_out"
    """Leave images labelled `normal` out, or count them with the benign ones, as in screening. They are easy to
    tell from cancers, so counting them raises the AUC. Lesion arms never see them."""
    split: Split = Split()
    max_folds: int | None = Field(None, ge=1)
    """Run only the first folds."""
    seed: int = Field(0, ge=0)
    """The first training seed."""
    seeds: int = Field(1, ge=1, le=100)
    """Repeat every fit with this many seeds, on the same folds."""
    start_from: str | None = None
    """A saved model whose weights replace the pretrained ones in each arm's first stage."""
    evaluation: Evaluation = Evaluation()
    resources: Resources = Resources()
    tracking: Tracking = Tracking()

    @field_validator("plugins", mode="before")
    @classmethod
    def _one_or_several(cls, plugins: Any) -> list[str]:
        return list(map(str, plugins if isinstance(plugins, list | tuple) else [plugins]))

    @model_validator(mode="after")
    def _arms_agree(self) -> Self:
        for pair in self.evaluation.comparisons:
            if pair[0] == pair[1] or not set(pair) <= set(self.arms):
                raise ValueError(f"comparison {list(pair)} must name two of the arms: {', '.join(self.arms)}")
        if len({arm.stages[-1].data for arm in self.arms.values()}) > 1:
            raise ValueError("arms share their folds, so each arm's last stage must use the same data")
        for name, arm in self.arms.items():
            if arm.stages[-1].input.unit == "cell":
                raise ValueError(f"arm {name} must end with a stage on mammograms, not on cells")
            if any(stage.data == "external" for stage in arm.stages):
                raise ValueError(f"arm {name} trains on `external`, which is only for testing")
            if {stage.network.weights for stage in arm.stages[1:]} - {None, arm.stages[0].network.weights}:
                raise ValueError(
                    f"a later stage of arm {name} starts from the stage before it, so it cannot use network.weights"
                )
            if len({stage.name for stage in arm.stages}) < len(arm.stages):
                raise ValueError(f"the stages of arm {name} need different names")
        return self

    @property
    def only_calibrates(self) -> bool:
        epochs = [stage.training.epochs for arm in self.arms.values() for stage in arm.stages]
        return bool(self.start_from) and not any(epochs)
