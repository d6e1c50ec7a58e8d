"""What is wrong with a row or file, gathered so that the user sees everything at once."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from mammo_ray.datasets.store import Exclusion
from mammo_ray.errors import UserError
from mammo_ray.imaging.scan import ImageError

_SHOWN_FOR_EACH_RULE = 50


@dataclass(frozen=True)
class Problem:
    where: str
    """Such as `row 7`. A card may keep it."""
    rule: str
    """What is wrong and what to do, without ids or paths. A card may keep it."""
    value: str = ""
    """The cell or path at fault. Only the user sees it."""

    @classmethod
    def of_file(cls, where: str, error: ImageError, path: str = "") -> "Problem":
        return cls(where, f"the file cannot be used: {error.reason}", path or error.file)

    def exclusion(self) -> Exclusion:
        return Exclusion(what=self.where, reason=self.rule)


class RowError(Exception):
    """Raised with a rule and a value by code that does not know which row it is reading."""

    def at(self, where: str) -> Problem:
        return Problem(where, *self.args)


def describe(problems: Sequence[Problem], shown: int = _SHOWN_FOR_EACH_RULE) -> str:
    by_rule = defaultdict(list)
    for problem in problems:
        value = problem.value if problem.value.isprintable() else repr(problem.value)
        by_rule[problem.rule].append(f"    {problem.where}{': ' if value else ''}{value}")
    lines = []
    for rule, lines_of_rule in by_rule.items():
        lines += [f"  {rule[0].upper()}{rule[1:]}", *lines_of_rule[:shown]]
        if len(lines_of_rule) > shown:
            lines.append(f"    and {len(lines_of_rule) - shown:,} more")
    return "\n".join(lines)


def refusal(subject: object, problems: Sequence[Problem], remedy: str = "") -> UserError:
    return UserError(
        f"{subject} has {counted(len(problems), 'problem')}:\n{describe(problems)}\n{remedy}".strip()
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
