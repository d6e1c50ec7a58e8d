"""A study's files and `--set`, laid over each other. Whatever comes later wins."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from mammo_ray.errors import UserError
from mammo_ray.settings import Stage, Study

SHORT_KEYS = {"epochs": "training.epochs"}
_OF_AN_ARM = ("ensemble", "search")


@dataclass(frozen=True)
class _Edit:
    """A change to every stage, or to those of one name."""

    stage: str | None
    path: list[str]
    """Empty for a stage's definition, which is merged into what is there."""
    value: Any
    key: str

    def apply(self, stage: dict[str, Any]) -> bool:
        if self.stage not in (None, stage_name(stage)):
            return False
        if self.path:
            assign(stage, self.path, copy.deepcopy(self.value), self.key)
        else:
            stage.update(_merged(stage, copy.deepcopy(self.value)))
        return True

    def apply_to_arm(self, arm: dict[str, Any]) -> bool:
        reached = [self.apply(stage) for stage in arm["stages"]]
        if reached and reached[-1]:
            _drop_overrides(arm, set(_dotted(self.value, self.path)))
        return any(reached)


class Layers:
    """In one file, `set` beats `stages`, and an arm's own `set` beats both."""

    def __init__(self) -> None:
        self.fields: dict[str, Any] = {}
        self._edits: list[_Edit] = []
        """Kept for arms that a later file brings."""
        self._unused: dict[str, str] = {}
        """The file that defines each stage which no arm has yet taken."""

    def add_file(self, fields: dict[str, Any], file: str) -> None:
        named, changes, arms = fields.pop("stages", {}), fields.pop("set", {}), fields.pop("arms", None)
        if arms is not None:
            # New arms replace the old, whose comparisons then mean nothing.
            self.fields.pop("arms", None)
            self.fields.get("evaluation", {}).pop("comparisons", None)
        self.fields = _merged(self.fields, fields)
        inherited = len(self._edits)
        for name, definition in named.items():
            self._record(_Edit(name, [], dict(definition or {}), f"stages.{name}"))
            self._unused[name] = file

        of_stages = {key: value for key, value in changes.items() if _is_of_stages(key)}
        edits = [_edit_of(key, value) for key, value in of_stages.items()]
        for edit in edits:
            self._record(edit)
            if edit.stage:
                self._unused[edit.stage] = file
        if arms is not None:
            self.fields["arms"] = {name: self._arm(name, arm, inherited) for name, arm in arms.items()}
        for arm in self._arms:
            for stage in arm["stages"]:
                self._unused.pop(stage_name(stage), None)
        # An earlier file without arms may offer more stages than its children take.
        self._unused = {name: each for name, each in self._unused.items() if each == file or arms is None}
        self.change({key: value for key, value in changes.items() if key not in of_stages})

    def change(self, changes: Mapping[str, Any]) -> None:
        """Applies dotted keys, as `--set` gives them."""
        for key, value in changes.items():
            path = key.split(".")
            if key == "arms":
                self._keep_arms(list(map(str, value)) if isinstance(value, list) else str(value).split(","))
            elif _is_of_stages(key) or path[0] in _OF_AN_ARM:
                _change_arms(self._arms, key, value)
            else:
                assign(self.fields, path, copy.deepcopy(value), key)

    def require_stages_used(self) -> None:
        for name, file in self._unused.items():
            used = ", ".join(dict.fromkeys(stage_name(each) for arm in self._arms for each in arm["stages"]))
            raise UserError(
                f"{file} has settings for the stage {name!r}, which no arm uses. The arms use {used or 'none'}. "
                "Correct the name, or list the stage in an arm."
            )

    @property
    def _arms(self) -> list[dict[str, Any]]:
        return list(self.fields.get("arms", {}).values())

    def _record(self, edit: _Edit) -> None:
        self._edits.append(edit)
        for arm in self._arms:
            edit.apply_to_arm(arm)

    def _arm(self, name: str, given: dict[str, Any], inherited: int) -> dict[str, Any]:
        arm = copy.deepcopy(given)
        own_changes, overrides = arm.pop("set", {}), {key: arm.pop(key) for key in _OF_AN_ARM if key in arm}
        if not isinstance(arm.get("stages", []), list):
            raise TypeError(name)
        arm["stages"] = [self._stage(name, stage, inherited) for stage in arm.get("stages", [])]
        for key, value in own_changes.items():
            if key.split(".")[0] in _OF_AN_ARM:
                assign(overrides, key.split("."), value, key)
            else:
                _change_arms([arm], key, value)
        return arm | overrides

    def _stage(self, arm: str, given: Any, inherited: int) -> dict[str, Any]:
        if isinstance(given, dict):
            # Written out in its arm, a stage takes nothing from an inherited one of its name.
            earlier = [edit for edit in self._edits[:inherited] if edit.path]
            edits = [*earlier, _Edit(None, [], given, arm), *self._edits[inherited:]]
            stage = {"name": stage_name(given)}
        elif any(edit.stage == str(given) and not edit.path for edit in self._edits):
            edits, stage = self._edits, {"name": str(given)}
        else:
            raise UserError(f"Arm {arm} uses the stage {given!r}; define it under `stages`.")
        for edit in edits:
            edit.apply(stage)
        return stage

    def _keep_arms(self, names: list[str]) -> None:
        arms = self.fields["arms"]
        if unknown := [name for name in names if name not in arms]:
            raise UserError(f"arms: {unknown[0]!r} is not one of {', '.join(arms)}.")
        self.fields["arms"] = {name: arms[name] for name in names}
        evaluation = self.fields.get("evaluation", {})
        pairs = evaluation.get("comparisons", [])
        evaluation["comparisons"] = [pair for pair in pairs if set(map(str, pair)) <= set(names)]


def stage_name(stage: dict[str, Any]) -> str:
    return str(stage.get("name", Stage().name))


def assign(node: Any, path: list[str], value: Any, key: str) -> None:
    step: Any = path[0]
    if isinstance(node, list):
        names = [stage_name(item) if isinstance(item, dict) else None for item in node]
        step = names.index(step) if step in names else int(step) if step.isdigit() else len(node)
        if step >= len(node):
            raise UserError(f"{key}: there is no {path[0]!r} in that list of {len(node)}.")
    elif not isinstance(node, dict):
        raise UserError(f"{key}: the setting before {step!r} is a single value.")
    if len(path) == 1:
        node[step] = value
        return
    if isinstance(node, dict) and node.get(step) is None:
        node[step] = {}
    assign(node[step], path[1:], value, key)


def _is_of_stages(key: str) -> bool:
    first = SHORT_KEYS.get(key, key).split(".")[0]
    return first == "stages" or (first in Stage.model_fields and first not in Study.model_fields)


def _edit_of(key: str, value: Any) -> _Edit:
    """`training.epochs` reaches every stage, and `stages.cells.training.epochs` those of that name."""
    path, stage = key.split("."), None
    if path[0] == "stages" and len(path) > 2:
        stage, path = path[1], path[2:]
    return _Edit(stage, SHORT_KEYS.get(".".join(path), ".".join(path)).split("."), value, key)


def _change_arms(arms: list[dict[str, Any]], key: str, value: Any) -> None:
    if key.split(".")[0] in _OF_AN_ARM:
        for arm in arms:
            assign(arm, key.split("."), copy.deepcopy(value), key)
        return
    edit = _edit_of(key, value)
    reached = [edit.apply_to_arm(arm) for arm in arms]
    if edit.stage and not any(reached):
        raise UserError(f"{key}: no arm has a stage named {edit.stage!r}.")


def _drop_overrides(arm: dict[str, Any], keys: set[str]) -> None:
    """An ensemble member's own value, or a search's, would otherwise win over one that was given later."""
    space = (arm.get("search") or {}).get("space", {})
    searched = bool(space)
    for overrides in (*(arm.get("ensemble") or []), space):
        for key in [key for key in overrides if SHORT_KEYS.get(key, key) in keys]:
            del overrides[key]
    if searched and not space:
        del arm["search"]


def _dotted(value: Any, path: list[str]) -> Iterator[str]:
    yield ".".join(path)
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield from _dotted(inner, [*path, key])


def _merged(base: Any, over: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    return base | {key: _merged(base.get(key), value) for key, value in over.items()}
