"""Importing any module changes no process-wide setting."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.acceptance

# Libraries change these settings when they are imported. So the script hooks the import system, compares the settings
# whenever control passes from one module's body to another's, and attributes each change to the running module.
SCRIPT = """
import importlib, importlib.machinery, json, logging, os, pathlib, sys, warnings

PACKAGES = ("vlm_count", "dataset_builder", "eval", "space")

def get_settings():
    root = logging.root
    return {
        "environment": dict(os.environ),
        "root logger": (root.level, list(root.handlers), list(root.filters), root.manager.disable),
        "warning filters": list(warnings.filters),
    }

running_modules, changes, previous = ["script"], [], get_settings()

def record_changes():
    global previous
    current = get_settings()
    if running_modules[-1].partition(".")[0] in PACKAGES:
        changes.extend([running_modules[-1], name] for name in current if current[name] != previous[name])
    previous = current

def exec_module(loader, module, original=importlib.machinery.SourceFileLoader.exec_module):
    is_boundary = any(name.partition(".")[0] in PACKAGES for name in (running_modules[-1], module.__name__))
    if not is_boundary:
        return original(loader, module)
    record_changes()
    running_modules.append(module.__name__)
    try:
        original(loader, module)
    finally:
        record_changes()
        running_modules.pop()

importlib.machinery.SourceFileLoader.exec_module = exec_module
for package in PACKAGES:
    for path in sorted(pathlib.Path(package).rglob("*.py")):
        if path.stem not in ("__main__", "inspect_task"):  # the task needs an optional extra
            importlib.import_module(".".join(path.with_suffix("").parts).removesuffix(".__init__"))
print(json.dumps(changes))
"""


def find_import_side_effects(root):
    # An earlier test may have set a variable here, which would hide a `setdefault` in the child.
    environment = {name: os.environ[name] for name in ("PATH", "HOME", "OMP_NUM_THREADS") if name in os.environ}
    result = subprocess.run([sys.executable, "-c", SCRIPT], cwd=root, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_imports_change_no_global_setting():
    assert find_import_side_effects(Path(__file__).parents[2]) == []


def test_script_detects_side_effects(tmp_path):
    (tmp_path / "eval").mkdir()
    (tmp_path / "library.py").write_text("import os; os.environ['LIBRARY'] = '1'")
    (tmp_path / "eval" / "__init__.py").write_text("import library")
    (tmp_path / "eval" / "noisy.py").write_text(
        "import logging, os, warnings; os.environ['X'] = '1'; logging.basicConfig(); warnings.simplefilter('error')"
    )
    expected = [["eval.noisy", name] for name in ("environment", "root logger", "warning filters")]
    assert find_import_side_effects(tmp_path) == expected
