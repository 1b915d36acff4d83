"""The user's own code, named as FILE.py:NAME or module:NAME: loading it, fingerprinting it and reporting its errors."""

import ast
import importlib
import importlib.util
import inspect
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opd_jax.errors import MeaninglessError, UserError
from opd_jax.fingerprints import checksum

_PACKAGE = Path(__file__).parent
_folders: list[str] = []  # that we have added to sys.path
_imported: dict[str, str] = {}  # the code that each of the user's modules had when it was last loaded


@dataclass(frozen=True)
class Extension:
    """Equal as long as the code is, so that loading it again compiles nothing."""

    name: str
    function: Callable[..., Any] = field(compare=False)
    fingerprint: str = ""  # empty if built in

    @property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    def takes(self, keyword: str) -> bool:
        """By that name, or among its **keywords."""
        return keyword in self.parameters or any(each.kind is each.VAR_KEYWORD for each in self.parameters.values())

    def check_options(self, group: str, options: Mapping[str, Any], shorthands: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords to call it with. `shorthands` are the settings of `group` that stand for built-in options."""
        for key, value in shorthands.items():
            if self.fingerprint or key not in self.parameters or key in options:
                fix = f"Set {group}.options.{key} instead." if key in self.parameters else "Leave it out."
                raise MeaninglessError(f"{group}.{key}={value} means nothing with {group}.name={self.name}. {fix}")
        for key in options:
            if not self.takes(key):
                known = ", ".join(list(self.parameters)[1:]) or "none"
                raise MeaninglessError(f"{group}.options.{key} means nothing with {self.name}. Its options: {known}.")
        return {**shorthands, **options}


def find(name: str, kind: str, built_in: Mapping[str, Callable[..., Any]]) -> Extension:
    """One of the `built_in` things of this `kind`, or the user's."""
    if name in built_in:
        return Extension(name, built_in[name])
    if ":" not in name:
        choices = f"Choose {', '.join(built_in)}, or" if built_in else "Name"
        raise UserError(f"There is no {kind} {name}. {choices} your own as FILE.py:NAME.")
    return load(name)


def load(name: str) -> Extension:
    module, _, attribute = name.rpartition(":")
    is_file = module.endswith(".py")
    path = Path(module).expanduser().resolve()
    _search_first([path.parent, Path.cwd()] if is_file else [Path.cwd()])  # as under `python FILE` and `python -m`
    importlib.invalidate_caches()
    with reporting(f"Cannot load {name}"):
        if module == "__main__":  # a notebook has no file, and a script holds much else
            function = getattr(sys.modules[module], attribute)
            return Extension(name, function, checksum([inspect.getsource(function)]))
        file = path if is_file else _file_of(module)
        own_name = "" if is_file else module
        _forget_if_edited(_sources(own_name, file, {}) if file else {})
        function = (
            runpy.run_path(str(path))[attribute] if is_file else getattr(importlib.import_module(module), attribute)
        )
        sources = _sources(own_name, file, {}) if file else {}  # again, since running it may have added to sys.path
        _imported.update(sources)
        if not callable(function):
            raise TypeError(f"{attribute} is not a function or class")
        return Extension(name, function, checksum(sorted(sources.values())))


def _search_first(folders: list[Path]) -> None:
    """After the libraries, but before the folders of earlier extensions, whose helpers may have the same names."""
    for entry in map(str, reversed(folders)):
        if entry in sys.path and entry not in _folders:
            continue
        for earlier in _folders:
            with suppress(ValueError):
                sys.path.remove(earlier)
        _folders[:] = [entry, *(earlier for earlier in _folders if earlier != entry)]
        sys.path += _folders
    for name in _imported.keys() & sys.modules.keys():
        top, file = name.partition(".")[0], Path(getattr(sys.modules[name], "__file__", None) or "")
        has_its_own = (folders[0] / f"{top}.py").exists() or (folders[0] / top).is_dir()
        if has_its_own and not file.is_relative_to(folders[0]):
            del sys.modules[name]


@contextmanager
def reporting(what: str) -> Iterator[None]:
    """Turns whatever the user's code raises, even `sys.exit`, into an error that shows the user's own lines."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(Path(frame.filename))]
        lines = "".join(traceback.format_list(frames[-5:])).rstrip()
        cause = str(error) if isinstance(error, UserError) else repr(error)
        raise UserError(f"{what}: {cause}" + (f"\n{lines}" if lines else "")) from error


def _is_users(file: Path) -> bool:
    installed = {"site-packages", "dist-packages"} & set(file.parts)
    ours_or_pythons = file.is_relative_to(_PACKAGE) or file.is_relative_to(Path(inspect.__file__).parent)
    return not (installed or ours_or_pythons or file.name.startswith("<frozen"))


def _file_of(module: str) -> Path | None:
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(module)
        if spec and spec.origin and spec.origin.endswith(".py"):
            return Path(spec.origin)
    return None


def _sources(module: str, file: Path, found: dict[str, str]) -> dict[str, str]:
    """The code of `file` and of the user's other modules that it imports, without comments or layout."""
    tree = ast.parse(file.read_bytes(), str(file))
    found[module] = ast.unparse(tree)
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    for name in _imports(tree, package):
        top = name.partition(".")[0]
        if top in sys.stdlib_module_names or ((root := _file_of(top)) and not _is_users(root)):
            continue  # looking inside a library would import it
        if name not in found and (imported := _file_of(name)) and _is_users(imported):
            _sources(name, imported, found)
    return found


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (parent, *(f"{parent}.{alias.name}" for alias in node.names))


def _forget_if_edited(sources: dict[str, str]) -> None:
    """Or a notebook would run the old code under the new fingerprint."""
    modules = {name: code for name, code in sources.items() if name}
    if any(_imported.get(name, code) != code for name, code in modules.items()):
        for name in modules:
            if cached := getattr(sys.modules.pop(name, None), "__cached__", None):
                Path(cached).unlink(missing_ok=True)  # Python dates it only to the second
