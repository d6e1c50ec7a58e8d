"""A study as a graph of fits, each named by what determines it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from mammo_ray.errors import UserError
from mammo_ray.naming import digest
from mammo_ray.plugins import Kind, Plugin, offering
from mammo_ray.settings import Arm, EpochSize, Range, Search, Stage, Study
from mammo_ray.studies.cohort import Cohort, Partition
from mammo_ray.studies.loading import changed_stage

if TYPE_CHECKING:
    from mammo_ray.tasks.task import Task

# Raise this whenever the same settings would give other weights, or a setting's default changes.
ARITHMETIC_VERSION = 1
# A checkpoint counts by its content, not by where it lies.
_NOT_IN_THE_NAME: dict[str, Any] = dict.fromkeys(("name", "data", "test_views"), True) | {
    "network": {"weights"}
}


@dataclass(frozen=True)
class InitialWeights:
    """The weights that an arm's first stage starts from."""

    name: str
    with_head: bool = False


@dataclass(frozen=True, eq=False)
class Fit:
    name: str
    arm: str
    """The first arm to use it."""
    position: str
    """Its stage, fold and so on, for people."""
    stage: Stage
    seed: int
    fold: int | None
    partition: Partition
    parent: "Fit | None"
    initial: InitialWeights | None
    """None after a parent, and for random weights."""
    plugins: tuple[Plugin, ...]
    """Those that offer its network, task or loss."""
    chosen: dict[str, Any] = field(default_factory=dict)

    def task(self) -> "Task":
        from mammo_ray.tasks.registry import build_task

        return build_task(self.stage, self.plugins, self.partition.class_counts)

    @cached_property
    def shares_backbone(self) -> bool:
        return self.stage.network.fixed_backbone and "shared_backbone" in self.task().accelerators

    @property
    def label(self) -> str:
        return f"{self.arm}-{self.position}"

    @property
    def scores_name(self) -> str:
        """Scoring other samples or views needs no new fit."""
        return digest(self.partition.scored_digest, self.stage.test_views)

    @property
    def key(self) -> str:
        return f"{self.name}-{self.scores_name}"

    @cached_property
    def training_samples(self) -> int:
        return int((self.partition.rows["role"] == "train").sum())

    @property
    def images_per_epoch(self) -> int:
        passes = self.stage.training.passes
        return passes.samples if isinstance(passes, EpochSize) else passes * self.training_samples

    @property
    def steps_per_epoch(self) -> int:
        """At most: under batch norm, a last batch of one sample joins the batch before."""
        training = self.stage.training
        return training.steps_per_epoch(math.ceil(self.training_samples / training.step_size))

    @property
    def steps(self) -> int:
        return self.stage.training.epochs * self.steps_per_epoch

    @property
    def pixels_per_epoch(self) -> int:
        """A rough measure of work, by which stages of different sizes can be compared."""
        return self.images_per_epoch * math.prod(self.stage.input.shape)

    @property
    def ancestors(self) -> list["Fit"]:
        return [*self.parent.ancestors, self.parent] if self.parent else []


@dataclass(frozen=True)
class Member:
    """One network of an arm in one fold. A search has several candidates for its last stage."""

    arm: str
    seed: int
    fold: int
    index: int
    candidates: tuple[Fit, ...]
    rungs: tuple[tuple[int, int], ...] = ()
    """After which epoch how many candidates go on."""


@dataclass(frozen=True)
class Plan:
    study: Study
    members: tuple[Member, ...]

    @property
    def longest_first(self) -> list[Member]:
        """By their number of stages, which is the order in which they train."""
        return sorted(self.members, key=lambda member: -len(member.candidates[0].ancestors))

    @property
    def fits(self) -> dict[str, Fit]:
        fits: dict[str, Fit] = {}
        for member in self.longest_first:
            for fit in (*member.candidates[0].ancestors, *member.candidates):
                fits.setdefault(fit.key, fit)
        return fits


InitialWeightsOf = Callable[[Stage, int | None], InitialWeights | None]


def plan_study(
    study: Study, cohort: Cohort, initial_weights_of: InitialWeightsOf, statistics_per_worker: bool
) -> Plan:
    """`statistics_per_worker` says that batch norm will not be synchronised, as on CPUs."""
    workers = study.resources.workers if statistics_per_worker else 1
    members: list[Member] = []
    for seed in range(study.seed, study.seed + study.seeds):
        for fold in range(cohort.fold_count):
            for name, arm in study.arms.items():
                builder = _ChainBuilder(study, cohort, initial_weights_of, workers, name, seed, fold)
                members += builder.members(arm)
    return Plan(study, tuple(members))


@dataclass(frozen=True)
class _ChainBuilder:
    study: Study
    cohort: Cohort
    initial_weights_of: InitialWeightsOf
    workers: int
    arm: str
    seed: int
    fold: int

    def members(self, arm: Arm) -> Iterator[Member]:
        parent = None
        for stage in arm.stages[:-1]:
            parent = self._fit(stage, parent, "", {})
        variants = dict.fromkeys(changed_stage(arm.stages[-1], changes) for changes in arm.ensemble or ({},))
        if len({(stage.input.unit, stage.data) for stage in (*variants, arm.stages[-1])}) > 1:
            raise UserError(f"The members of arm {self.arm} must keep its data and input.unit.")
        for index, stage in enumerate(variants):
            suffix = f"-member{index}" if len(variants) > 1 else ""
            if arm.search is None:
                yield Member(self.arm, self.seed, self.fold, index, (self._fit(stage, parent, suffix, {}),))
                continue
            fits = [
                self._fit(changed_stage(stage, chosen), parent, f"{suffix}-try{number}", chosen)
                for number, chosen in enumerate(_draw(arm.search, self.study.seed))
            ]
            candidates = tuple({fit.name: fit for fit in fits}.values())
            yield Member(self.arm, self.seed, self.fold, index, candidates, _rungs(candidates, arm.search))

    def _fit(self, stage: Stage, parent: Fit | None, suffix: str, chosen: dict[str, Any]) -> Fit:
        if parent and parent.stage.network.backbone != stage.network.backbone:
            raise UserError(
                f"Arm {self.arm}: stage {stage.name} uses {stage.network.backbone}, but starts from "
                f"{parent.stage.name}, which uses {parent.stage.network.backbone}. Give both one backbone."
            )
        workers = self.study.resources.workers
        if stage.training.batch_size < 2 * workers:
            raise UserError(f"{workers} workers need a training.batch_size of at least {2 * workers}.")
        partition = self.cohort.partition(stage, self.fold, self.study.arms[self.arm].leak)
        in_fold = stage.data == self.cohort.tested or (parent is not None and parent.fold is not None)
        fold = self.fold if in_fold else None
        initial = None if parent else self.initial_weights_of(stage, fold)
        last = stage.name == self.study.arms[self.arm].stages[-1].name
        if last and stage.training.epochs == 0 and not (initial and initial.with_head):
            raise UserError(
                f"Arm {self.arm} has 0 epochs, which would test an untrained head. "
                "Train at least 1, or give start_from a model with the same input and head, and an arm of "
                "one stage, such as mstl's control."
            )
        used: dict[Kind, str] = {
            "network": stage.network.backbone,
            "task": stage.task,
            "loss": stage.training.loss,
        }
        offered = (offering(self.cohort.plugins, kind, name) for kind, name in used.items())
        plugins = tuple(dict.fromkeys(filter(None, offered)))
        name = digest(
            ARITHMETIC_VERSION,
            # Without defaults, so that a later release's new settings do not retrain finished fits.
            stage.model_dump(mode="json", exclude=_NOT_IN_THE_NAME, exclude_defaults=True),
            partition.learning_digest,
            parent.name if parent else initial and initial.name,
            self.seed,
            self.workers if stage.network.updates_batch_norm else 1,
            *(plugin.digest for plugin in plugins),
        )
        where = "shared" if fold is None else f"fold{fold}"
        position = f"{stage.name}-{where}{suffix}" + (f"-seed{self.seed}" if self.study.seeds > 1 else "")
        return Fit(
            name, self.arm, position, stage, self.seed, fold, partition, parent, initial, plugins, chosen
        )


def _draw(search: Search, seed: int) -> list[dict[str, Any]]:
    if fixed := {"data", "name", "input.unit"} & set(search.space):
        raise UserError(f"A search cannot vary {fixed.pop()}: its candidates must score the same samples.")
    generator = np.random.default_rng(seed)
    return [
        {key: _value(search.space[key], generator) for key in sorted(search.space)}
        for _ in range(search.trials)
    ]


def _value(values: Range, generator: np.random.Generator) -> Any:
    if values.low is None or values.high is None:
        return values.choices[generator.integers(len(values.choices))]
    share = generator.random()
    if values.log:
        return float(f"{values.low * (values.high / values.low) ** share:.3g}")
    return float(f"{values.low + (values.high - values.low) * share:.3g}")


def _rungs(candidates: tuple[Fit, ...], search: Search) -> tuple[tuple[int, int], ...]:
    """The last rung leaves one candidate at half its epochs; each rung before comes `reduction` times earlier."""
    counts = [len(candidates)]
    while counts[-1] > 1:
        counts.append(math.ceil(counts[-1] / search.reduction))
    half = min(fit.stage.training.epochs for fit in candidates) / 2
    epochs = [max(1, round(half / search.reduction**back)) for back in reversed(range(len(counts) - 1))]
    return tuple(dict(zip(epochs, counts[1:], strict=True)).items())
