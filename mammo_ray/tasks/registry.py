"""From the names in a stage's settings to the built-in or plugged-in things that they mean."""

from collections.abc import Sequence
from typing import Any

from mammo_ray.errors import UserError
from mammo_ray.plugins import Kind, Plugin
from mammo_ray.settings import Stage
from mammo_ray.tasks.classification import Classification
from mammo_ray.tasks.losses import built_in_losses
from mammo_ray.tasks.task import Task

TASKS: dict[str, type[Task]] = {"classification": Classification}


def task_class(stage: Stage, plugins: Sequence[Plugin]) -> type[Task]:
    found = _named("task", stage.task, TASKS, plugins)
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise UserError(f"The task {stage.task!r} must be a subclass of mammo_ray.Task.")
    if lacking := sorted(found.__abstractmethods__):
        raise UserError(f"The task {stage.task!r} lacks the methods {', '.join(lacking)}.")
    return found


def build_task(stage: Stage, plugins: Sequence[Plugin] = (), class_counts: Sequence[int] = (1, 1)) -> Task:
    loss = _named("loss", stage.training.loss, built_in_losses(stage.training), plugins)
    return task_class(stage, plugins)(stage, class_counts, loss)


def _named(kind: Kind, name: str, built_in: dict[str, Any], plugins: Sequence[Plugin]) -> Any:
    known = built_in | {name: value for plugin in plugins for name, value in plugin.offers(kind).items()}
    if name not in known:
        raise UserError(
            f"There is no {kind} {name!r}. Choose from {', '.join(known)}, or list the file that registers it "
            "under `plugins`."
        )
    return known[name]
