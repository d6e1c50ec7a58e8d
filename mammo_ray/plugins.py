"""A user's own networks, losses and tasks. A plug-in travels as its source, so workers need no copy of the file."""

import ast
import importlib
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, resolve_name, spec_from_loader
from typing import Any, Literal, TypeVar

from mammo_ray.errors import UserError
from mammo_ray.naming import digest
from mammo_ray.storage import Location, LocationLike

Kind = Literal["network", "loss", "task"]
T = TypeVar("T")

_MARK = "_mammo_ray_registration"


def register_network(name: str) -> Callable[[T], T]:
    """Offer a backbone to studies that list this file under `plugins`.

    The decorated class or function is called without arguments. Its module gets normalised pictures, batch by
    3 by rows by columns, and gives features: batch by channels, or batch by channels by rows by columns.

    Args:
        name: What `network.backbone` calls it.

    Example:
        >>> @mammo_ray.register_network("two_layers")
        ... def two_layers():
        ...     return nn.Sequential(nn.Conv2d(3, 16, 5, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2))
    """
    return _marker("network", name)


def register_loss(name: str) -> Callable[[T], T]:
    """Offer a loss to studies that list this file under `plugins`.

    The decorated function gets logits, batch by classes, and integer labels. It gives each sample's loss.

    Args:
        name: What `training.loss` calls it.

    Example:
        >>> @mammo_ray.register_loss("brier")
        ... def brier(logits, labels):
        ...     return (logits.softmax(1)[:, 1] - labels) ** 2
    """
    return _marker("loss", name)


def register_task(name: str) -> Callable[[T], T]:
    """Offer a subclass of `Task` to studies that list this file under `plugins`.

    Args:
        name: What a stage's `task` calls it.

    Example:
        >>> @mammo_ray.register_task("linear")
        ... class Linear(mammo_ray.Classification):
        ...     def build_head(self, shape):
        ...         return nn.Sequential(nn.Flatten(), nn.Linear(shape.numel(), self.classes))
    """
    return _marker("task", name)


@dataclass(frozen=True)
class Plugin:
    module: str
    files: tuple[tuple[str, bytes], ...]
    """The module's own source and that of the user's files which it imports, each with its relative path."""

    @cached_property
    def digest(self) -> str:
        return digest(self.files)

    def offers(self, kind: Kind) -> dict[str, Any]:
        """Runs the plug-in, once in each process."""
        return {name: value for (own_kind, name), value in _registered(self).items() if own_kind == kind}


def read_plugins(given: Iterable[LocationLike]) -> tuple[Plugin, ...]:
    """Each is a Python file or the name of an installed module."""
    plugins = tuple(dict.fromkeys(_read(str(each)) for each in given))
    owners: dict[tuple[Kind, str], Plugin] = {}
    for plugin in plugins:
        if not _registered(plugin):
            raise UserError(
                f"The plug-in {plugin.module} registers nothing. Decorate what it offers, as in "
                "@mammo_ray.register_loss('mine')."
            )
        for (kind, name), value in _registered(plugin).items():
            first = owners.setdefault((kind, name), plugin)
            if first.offers(kind)[name].__module__ != value.__module__:
                raise UserError(
                    f"The plug-ins {first.module} and {plugin.module} both register the {kind} {name!r}."
                )
    return plugins


def offering(plugins: Iterable[Plugin], kind: Kind, name: str) -> Plugin | None:
    return next((plugin for plugin in plugins if name in plugin.offers(kind)), None)


def failure_of(plugins: Sequence[Plugin], error: Exception) -> UserError:
    """One message for an exception in a plug-in, with the last line of the user's that it passed."""
    files = {path for plugin in plugins for path, _ in plugin.files}
    lines = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files]
    where = f" in {lines[-1].filename}, line {lines[-1].lineno}" if lines else ""
    names = " or ".join(plugin.module for plugin in plugins)
    return UserError(f"The plug-in {names} failed{where}: {type(error).__name__}: {error}")


def _marker(kind: Kind, name: str) -> Callable[[T], T]:
    if not isinstance(name, str):
        raise TypeError(f"register_{kind} needs a name, as in @register_{kind}('mine').")

    def mark(value: T) -> T:
        setattr(value, _MARK, (kind, name))
        return value

    return mark


def _read(given: str) -> Plugin:
    if given.endswith(".py"):
        file = Location.of(given)
        if not file.exists():
            raise UserError(f"The plug-in {file} does not exist. Correct the path.")
        root, module, within = file.parent, file.name.removesuffix(".py"), ""
    else:
        module, within = given, given.partition(".")[0]
        spec = find_spec(within) if within.isidentifier() else None
        if not (spec and spec.origin):
            raise UserError(f"The plug-in {given} is neither a .py file nor an installed module.")
        root = Location.of(spec.origin).parent / (".." if spec.submodule_search_locations else ".")
    return Plugin(module, tuple(sorted(_sources(root, module, within).items())))


def _paths_of(module: str) -> tuple[str, str]:
    stem = module.replace(".", "/")
    return f"{stem}/__init__.py", f"{stem}.py"


def _sources(root: Location, module: str, within: str) -> dict[str, bytes]:
    """`within` keeps an installed module from taking its neighbours along."""
    found: dict[str, bytes] = {}
    pending = [module]
    while pending:
        name = pending.pop()
        path = next((path for path in _paths_of(name) if (root / path).exists()), None)
        top, parent = name.partition(".")[0], name.rpartition(".")[0]
        if not path or path in found or top == "mammo_ray" or within not in ("", top):
            continue
        found[path] = (root / path).read_bytes()
        # A folder without __init__.py is a package too.
        while parent and not (root / _paths_of(parent)[0]).exists():
            found[_paths_of(parent)[0]], parent = b"", parent.rpartition(".")[0]
        package = name if path.endswith("__init__.py") else name.rpartition(".")[0]
        try:
            pending += [*filter(None, [parent]), *_imports(found[path], package)]
        except (SyntaxError, ImportError) as error:
            raise UserError(f"The plug-in's file {root / path} cannot be read: {error}") from error
    return found


def _imports(source: bytes, package: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


class _Importer(MetaPathFinder, SourceLoader):  # type: ignore[misc]
    def __init__(self, files: dict[str, bytes]) -> None:
        self._files = files

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return spec_from_loader(fullname, self) if self._files.keys() & _paths_of(fullname) else None

    def get_filename(self, fullname: str) -> str:  # type: ignore[override]
        return next(path for path in _paths_of(fullname) if path in self._files)

    def get_data(self, path: str) -> bytes:
        return self._files[path]


@cache
def _registered(plugin: Plugin) -> dict[tuple[Kind, str], Any]:
    files = dict(plugin.files)
    names = [path.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for path in files]
    # The user's program may have imported these files itself, perhaps before they were edited.
    earlier = {name: sys.modules.pop(name) for name in names if name in sys.modules}
    sys.meta_path.insert(0, importer := _Importer(files))
    try:
        modules = [importlib.import_module(name) for name in (plugin.module, *names)]
    except Exception as error:
        raise failure_of([plugin], error) from error
    finally:
        sys.meta_path.remove(importer)
        sys.modules |= {
            name: old for name, old in earlier.items() if not isinstance(old.__loader__, _Importer)
        }
    values = [value for module in modules for value in vars(module).values() if callable(value)]
    return {vars(value)[_MARK]: value for value in values if _MARK in getattr(value, "__dict__", ())}
