"""Load user-defined functions, and compute digests that change when their code does."""

import dis
import inspect
import runpy
import types
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from types import CodeType
from typing import Any

from vlm_count.errors import UserError, create_unknown_name_error, summarize_exception
from vlm_count.hashing import compute_digest

Function = Callable[..., Any]
LAZY_IMPORT: Any = getattr(types, "LazyImportType", ())  # from Python 3.15 on


def load_function(file: str, name: str) -> tuple[Function, str]:
    """Run the Python `file`, and return its function `name` with the digest of the file's content."""
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise UserError(f"There is no file {file}.")
    source_digest = compute_digest(path.read_bytes().hex())
    functions = _load_functions(path, source_digest)
    if name not in functions:
        raise create_unknown_name_error(f"function in {path.name}", name, functions)
    return functions[name], source_digest


@lru_cache(maxsize=32)
def _load_functions(path: Path, source_digest: str) -> dict[str, Function]:
    """Cached by `source_digest`, so that naming a function twice gives one intervention."""
    try:
        names = runpy.run_path(str(path))
    except Exception as error:
        raise UserError(f"{path.name} failed to load: {type(error).__name__}: {summarize_exception(error)}") from error
    return {name: value for name, value in names.items() if callable(value) and not name.startswith("_")}


def compute_callable_digest(function: Function) -> str:
    """Hash the code of `function` and the values that it references, as `datasets` does for mapped functions."""
    from datasets.fingerprint import Hasher

    return str(Hasher.hash(_collect_contents(function, set())))


def _collect_contents(value: object, visited_ids: set[int]) -> object:
    """Decompose a function, because pickle serializes one from an importable module by its name alone."""
    if isinstance(value, partial):
        return _collect_contents(value.func, visited_ids), value.args, value.keywords
    if not callable(value) or id(value) in visited_ids:
        return value
    visited_ids.add(id(value))
    if not inspect.isfunction(value):
        method = getattr(value, "__func__", type(value).__call__)
        return value, _collect_contents(method, visited_ids) if inspect.isfunction(method) else None
    global_values = {
        name: value.__globals__[name] for name in _iter_global_names(value.__code__) if name in value.__globals__
    }
    dependencies = {}
    for name, referenced in (global_values | dict(inspect.getclosurevars(value).nonlocals)).items():
        item = referenced.resolve() if isinstance(referenced, LAZY_IMPORT) else referenced
        dependencies[name] = (
            _collect_contents(item, visited_ids) if getattr(item, "__module__", None) == value.__module__ else item
        )
    return value.__code__, value.__defaults__, value.__kwdefaults__, dependencies


def _iter_global_names(code: CodeType) -> Iterator[str]:
    """Include those of nested lambdas and generator expressions, which `inspect.getclosurevars` omits."""
    yield from (instruction.argval for instruction in dis.get_instructions(code) if instruction.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _iter_global_names(inner)


def get_function_name(function: Callable[..., object]) -> str:
    """Return the name of `function`, which may be a `partial`, a lambda or a callable object."""
    inner = function.func if isinstance(function, partial) else function
    return getattr(inner, "__name__", type(inner).__name__).strip("<>")
