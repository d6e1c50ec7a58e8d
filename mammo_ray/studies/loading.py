"""From a preset's name or a YAML file, and `--set`, to a validated study."""

import copy
import difflib
import re
from collections.abc import Mapping
from importlib.resources import files
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from mammo_ray import settings
from mammo_ray.errors import UserError
from mammo_ray.settings import Stage, Study
from mammo_ray.storage import Location

_PRESETS = files("mammo_ray.studies") / "presets"
_SHORT_KEYS = {"epochs": "training.epochs"}
# How pydantic names the forms of `input.size` and `training.passes`.
_FORM = re.compile(r"constrained-int$|tuple\[|EpochSize$")
M = TypeVar("M", bound=BaseModel)


def preset_names() -> list[str]:
    return sorted(
        file.name.removesuffix(".yaml") for file in _PRESETS.iterdir() if file.name.endswith(".yaml")
    )


def load_study(study: str, changes: Mapping[str, Any] | None = None) -> Study:
    """`study` is a preset's name or a file. `changes` maps dotted keys to values, as `--set` does."""
    fields = _read(study, ())
    try:
        own_changes = fields.pop("set", {})
        _expand_arms(fields)
        for key, value in [*own_changes.items(), *(changes or {}).items()]:
            _change(fields, _SHORT_KEYS.get(key, key), value)
    except (AttributeError, TypeError) as error:
        raise UserError(
            f"{study} is not laid out as a study: `stages`, `arms`, each arm and `set` are mappings, "
            "and an arm's `stages` is a list."
        ) from error
    return _validated(Study, fields, study)


def parse_changes(assignments: list[str]) -> dict[str, Any]:
    changes = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise UserError(f"--set {assignment}: write KEY=VALUE, as in --set epochs=5.")
        changes[key.strip()] = _parsed(text, f"--set {assignment}")
    return changes


def changed_stage(stage: Stage, changes: Mapping[str, Any]) -> Stage:
    fields = stage.model_dump(mode="json")
    for key, value in changes.items():
        _assign(fields, _SHORT_KEYS.get(key, key).split("."), value, key)
    return _validated(Stage, fields, f"stage {stage.name}")


def study_yaml(study: Study) -> bytes:
    return yaml.safe_dump(study.model_dump(mode="json"), sort_keys=False).encode()


def _parsed(text: str | bytes, where: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise UserError(f"{where} is not valid YAML: {' '.join(str(error).split())}") from error


def _read(study: str, extended_by: tuple[str, ...]) -> dict[str, Any]:
    if study in extended_by:
        raise UserError(f"{study} extends itself. Remove the circle: {' > '.join(extended_by)}.")
    place = Location.of(study)
    if study in preset_names():
        text = (_PRESETS / f"{study}.yaml").read_bytes()
    elif place.exists() and not place.is_dir():
        text = place.read_bytes()
    else:
        raise UserError(f"{study!r} is neither a study file nor a preset ({', '.join(preset_names())}).")
    fields = _parsed(text, study)
    if not isinstance(fields, dict):
        raise UserError(f"{study} must hold a mapping of settings, such as `extends: recommended`.")
    if not (base := fields.pop("extends", None)):
        return fields
    inherited = _read(
        base if base in preset_names() else str(place.parent / str(base)), (*extended_by, study)
    )
    if "arms" in fields:
        # New arms replace the old, whose comparisons then mean nothing.
        inherited.pop("arms", None)
        inherited.get("evaluation", {}).pop("comparisons", None)
    return _merged(inherited, fields)


def _merged(base: Any, over: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    return base | {key: _merged(base.get(key), value) for key, value in over.items()}


def _expand_arms(fields: dict[str, Any]) -> None:
    """Replace stage names by the stages that they name, and apply each arm's `set`."""
    named = fields.pop("stages", {})
    for arm_name, arm in fields.get("arms", {}).items():
        for stage in arm.get("stages", []):
            if isinstance(stage, str) and stage not in named:
                raise UserError(f"Arm {arm_name} uses the stage {stage!r}; define it under `stages`.")
        arm["stages"] = [
            copy.deepcopy({"name": stage} | named[stage] if isinstance(stage, str) else stage)
            for stage in arm.get("stages", [])
        ]
        for key, value in arm.pop("set", {}).items():
            _change_stages([arm], _SHORT_KEYS.get(key, key), value)


def _change(fields: dict[str, Any], key: str, value: Any) -> None:
    first = key.split(".")[0]
    if key == "arms":
        _keep_arms(fields, value.split(",") if isinstance(value, str) else value)
    elif first in Study.model_fields or first not in {*Stage.model_fields, "stages", "ensemble", "search"}:
        _assign(fields, key.split("."), value, key)
    else:
        _change_stages(list(fields.get("arms", {}).values()), key, value)


def _change_stages(arms: list[dict[str, Any]], key: str, value: Any) -> None:
    """`training.epochs` reaches every stage, and `stages.cells.training.epochs` those of that name."""
    path, only = key.split("."), None
    if path[0] in ("ensemble", "search"):
        for arm in arms:
            _assign(arm, path, value, key)
        return
    if path[0] == "stages" and len(path) > 2:
        only, path = path[1], path[2:]
    reached = False
    for arm in arms:
        for stage in arm["stages"]:
            if only in (None, _stage_name(stage)):
                reached = True
                _assign(stage, path, copy.deepcopy(value), key)
                # Or a member's own value would silently win over the user's.
                for member in arm.get("ensemble") or [] if stage is arm["stages"][-1] else []:
                    for own in [own for own in member if _SHORT_KEYS.get(own, own) == ".".join(path)]:
                        del member[own]
    if not reached:
        raise UserError(f"{key}: no arm has a stage named {only!r}.")


def _stage_name(stage: dict[str, Any]) -> str:
    return stage.get("name", Stage().name)


def _keep_arms(fields: dict[str, Any], names: list[str]) -> None:
    if unknown := [name for name in names if name not in fields["arms"]]:
        raise UserError(f"arms: {unknown[0]!r} is not one of {', '.join(fields['arms'])}.")
    fields["arms"] = {name: fields["arms"][name] for name in names}
    evaluation = fields.get("evaluation", {})
    evaluation["comparisons"] = [
        pair for pair in evaluation.get("comparisons", []) if set(pair) <= set(names)
    ]


def _assign(node: Any, path: list[str], value: Any, key: str) -> None:
    step: Any = path[0]
    if isinstance(node, list):
        names = [_stage_name(item) if isinstance(item, dict) else None for item in node]
        step = int(step) if step.isdigit() else names.index(step) if step in names else len(node)
        if step >= len(node):
            raise UserError(f"{key}: there is no {path[0]!r} in that list of {len(node)}.")
    elif not isinstance(node, dict):
        raise UserError(f"{key}: the setting before {step!r} is a single value.")
    if len(path) == 1:
        node[step] = value
        return
    if isinstance(node, dict) and node.get(step) is None:
        node[step] = {}
    _assign(node[step], path[1:], value, key)


def _validated(kind: type[M], fields: dict[str, Any], where: str) -> M:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        problems: dict[tuple[str, ...], str] = {}
        for problem in _without_other_forms(error):
            path = [str(part) for part in problem["loc"]]
            if problem["type"] == "too_short" and len(error.errors()) > 1:
                continue  # Only an echo of the fault inside the list.
            if problem["type"] == "extra_forbidden":
                close = difflib.get_close_matches(path[-1], _known_keys(), n=1)
                advice = (
                    f"did you mean {close[0]}?" if close and close[0] != path[-1] else "see docs/settings.md"
                )
                message = f"unknown key; {advice}"
            else:
                given = "" if isinstance(problem["input"], dict) else f" (got {problem['input']!r})"
                message = problem["msg"].removeprefix("Value error, ") + given
            # One `--set` reaches every stage; say it once.
            problems.setdefault((*path[-1:], message), f"{'.'.join(path) or 'study'}: {message}")
        raise UserError(f"{where}: " + "\n  ".join(problems.values())) from error


def _without_other_forms(error: ValidationError) -> list[dict[str, Any]]:
    """A setting with two forms fails once for each. Only the form that the user meant is worth a message."""
    by_setting: dict[tuple, list[dict[str, Any]]] = {}
    for problem in error.errors():
        path = problem["loc"]
        form = next((at for at, part in enumerate(path) if _FORM.match(str(part))), None)
        plain = path if form is None else path[:form] + path[form + 1 :]
        by_setting.setdefault(path[:form], []).append({**problem, "loc": plain})
    return [
        problem
        for problems in by_setting.values()
        for problem in [each for each in problems if not each["type"].endswith("_type")] or problems[:1]
    ]


def _known_keys() -> list[str]:
    return [*_SHORT_KEYS, *(key for kind in settings.Settings.__subclasses__() for key in kind.model_fields)]
