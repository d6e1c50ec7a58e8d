"""MLflow and Weights & Biases, through Ray's own callbacks."""

import os
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from ray.tune import Callback

from mammo_ray.errors import UserError
from mammo_ray.settings import Study

# MLflow would otherwise also report to its makers, and hold Tune up for minutes during an outage.
_QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2"}
_FIGURES_ONLY = {"console": "off", "disable_git": True, "save_code": False, "x_disable_meta": True}


def trackers(study: Study) -> list[Callback]:
    """Each has been set up once, so a wrong address or a missing key stops the run before it trains."""
    makers = {"mlflow": _mlflow, "wandb": _wandb}
    callbacks: list[Callback] = []
    for name, make in makers.items():
        if not (target := getattr(study.tracking, name)):
            continue
        if not find_spec(name):
            raise UserError(
                f"tracking.{name} needs the {name} extra: pip install '.[{name}]' in the checkout."
            )
        try:
            callback = make(target, study.name)
            callback.setup()
        except Exception as error:
            cause = str(error).splitlines()[0][:200]
            raise UserError(
                f"tracking.{name}={target} cannot be used ({cause}). Mend it or leave it out."
            ) from error
        callbacks.append(_Optional(name, callback))
    return callbacks


def _mlflow(uri: str, study: str) -> Callback:
    from ray.air.integrations.mlflow import MLflowLoggerCallback

    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    return MLflowLoggerCallback(tracking_uri=uri, experiment_name=study)


def _wandb(project: str, study: str) -> Callback:
    from ray.air.integrations.wandb import WandbLoggerCallback

    return WandbLoggerCallback(project=project, group=study, settings=_FIGURES_ONLY)


class _Optional(Callback):
    """Tune ends the whole study when a callback raises, and a tracker's outage is not worth that."""

    def __init__(self, name: str, tracker: Callback) -> None:
        self._name, self._tracker, self._failed = name, tracker, False

    def __reduce__(self) -> tuple:
        # Tune stores its callbacks in the run folder, and a client may hold a key.
        return Callback, ()

    def __deepcopy__(self, memo: Any) -> Callback:
        return self

    def on_trial_start(self, *arguments: Any, **info: Any) -> None:
        self._tell(self._tracker.on_trial_start, arguments, info)

    def on_trial_result(self, *arguments: Any, **info: Any) -> None:
        self._tell(self._tracker.on_trial_result, arguments, info)

    def on_trial_complete(self, *arguments: Any, **info: Any) -> None:
        self._tell(self._tracker.on_trial_complete, arguments, info)

    def on_trial_error(self, *arguments: Any, **info: Any) -> None:
        self._tell(self._tracker.on_trial_error, arguments, info)

    def on_experiment_end(self, *arguments: Any, **info: Any) -> None:
        self._tell(self._tracker.on_experiment_end, arguments, info)

    def _tell(self, hook: Callable[..., None], arguments: tuple, info: dict[str, Any]) -> None:
        if self._failed:
            return
        try:
            hook(*arguments, **info)
        except Exception as error:
            self._failed = True
            print(
                f"{self._name} failed ({type(error).__name__}); the run goes on without it.", file=sys.stderr
            )
