"""eval.compat is the only importer of transformers and peft internals."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

from eval import compat

COMPAT_PATH = Path(compat.__file__)


def list_internal_imports(path):
    modules = []
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.module:
            modules.append(node.module)
        elif isinstance(node, ast.Import):
            modules.extend(alias.name for alias in node.names)
    return [module for module in modules if module.startswith(("transformers.", "peft."))]


def test_only_compat_imports_internals():
    imports = {path: list_internal_imports(path) for path in COMPAT_PATH.parent.rglob("*.py")}
    assert imports.pop(COMPAT_PATH)
    assert {path: modules for path, modules in imports.items() if modules} == {}


def test_lazy_exports_resolve():
    for names in compat.LAZY_EXPORTS.values():
        for name in names:
            assert getattr(compat, name) is not None


def test_unknown_name_raises():
    with pytest.raises(AttributeError, match="no_such_name"):
        _ = compat.no_such_name


def test_compat_imports_without_torch():
    code = "import sys, eval.compat; assert not {'torch', 'transformers', 'peft'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=COMPAT_PATH.parents[1])
