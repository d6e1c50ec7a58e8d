"""From a preset's name or a YAML file, and `--set`, to a validated study."""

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
from mammo_ray.studies.layers import SHORT_KEYS, Layers, assign

_PRESETS = files("mammo_ray.studies") / "presets"
# How pydantic names the forms of `input.size` and `training.passes`.
_FORM = re.compile(r"constrained-int$|tuple\[|literal\[|EpochSize$")
M = TypeVar("M", bound=BaseModel)


def preset_names() -> list[str]:
    return sorted(
        file.name.removesuffix(".yaml") for file in _PRESETS.iterdir() if file.name.endswith(".yaml")
    )


def load_study(study: str, changes: Mapping[str, Any] | None = None) -> Study:
    """`study` is a preset's name or a file. `changes` maps dotted keys to values, as `--set` does."""
    chain, layers = _read(study, ()), Layers()
    try:
        for file, fields in chain:
            layers.add_file(fields, file)
        layers.require_stages_used()
        layers.change(changes or {})
    except (AttributeError, TypeError) as error:
        raise UserError(
            f"{study} is not laid out as a study: `stages`, `arms`, each arm and `set` are mappings, "
            "and an arm's `stages` is a list."
        ) from error
    return _validated(Study, layers.fields, study)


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
        assign(fields, SHORT_KEYS.get(key, key).split("."), value, key)
    return _validated(Stage, fields, f"stage {stage.name}")


def study_yaml(study: Study) -> bytes:
    return yaml.safe_dump(study.model_dump(mode="json"), sort_keys=False).encode()


class _Loader(yaml.SafeLoader):
    """YAML would keep only the last of two equal keys, and read the arm 2024 as a number."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats `{key.value}`. Keep one.")
                seen.add(key.value)
                key.tag = "tag:yaml.org,2002:str"
        return node


def _parsed(text: str | bytes, where: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise UserError(f"{where} is not valid YAML: {' '.join(str(error).split())}") from error


def _read(study: str, extended_by: tuple[str, ...]) -> list[tuple[str, dict[str, Any]]]:
    """The files that it extends, the earliest first, and then itself."""
    if study in extended_by:
        raise UserError(f"{study} extends itself. Remove the circle: {' > '.join(extended_by)}.")
    file = Location.of(study)
    if study in preset_names():
        text = (_PRESETS / f"{study}.yaml").read_bytes()
    elif file.exists() and not file.is_dir():
        text = file.read_bytes()
    else:
        raise UserError(f"{study!r} is neither a study file nor a preset ({', '.join(preset_names())}).")
    fields = _parsed(text, study)
    if not isinstance(fields, dict):
        raise UserError(f"{study} must hold a mapping of settings, such as `extends: recommended`.")
    if isinstance(listed := fields.get("plugins"), list):
        # A plug-in beside its study file is found from any folder.
        beside = [file.parent / str(each) for each in listed]
        fields["plugins"] = [
            near if near.name.endswith(".py") and near.exists() else each
            for near, each in zip(beside, listed, strict=True)
        ]
    if not (base := fields.pop("extends", None)):
        return [(study, fields)]
    parent = base if base in preset_names() else str(file.parent / str(base))
    return [*_read(parent, (*extended_by, study)), (study, fields)]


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
    return [*SHORT_KEYS, *(key for kind in settings.Settings.__subclasses__() for key in kind.model_fields)]
