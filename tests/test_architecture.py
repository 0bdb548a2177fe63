"""The layers of docs/architecture.md: what may import what."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "src"
MODULES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.rglob("*.py")
}
MAY_IMPORT = {
    "tensors": set(),
    "noise": {"tensors"},
    "control": {"noise"},
    "models": {"spec"},
    "optim": {"tensors", "step_sizes", "order"},
    "data": {"tensors", "batch", "order", "ranks", "spec", "svmlight", "run_folder"},
    "callbacks": {"tensors", "noise", "control", "objective", "batch", "curvature"},
    "linear": {"step_sizes", "svmlight", "journal", "run_folder"},
    "reporting": {"run_folder"},
}


def imports_of(module):
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom) and node.module in MODULES:
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in MODULES else node.module


def test_there_is_no_import_cycle():
    graph = {module: set(imports_of(module)) for module in MODULES}
    assert set(TopologicalSorter(graph).static_order()) == set(MODULES)


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_a_part_imports_only_those_below_it(part):
    own = [module for module in MODULES if module.startswith(f"noisebatch.{part}")]
    used = {other.split(".")[1] for module in own for other in imports_of(module)}
    assert used - {part, "errors"} == MAY_IMPORT[part]


def test_these_parts_are_free_of_torch():
    parts = ("train", "solve", "report", "reporting", "linear.run", "control.recommendation")
    program = "".join(f"import noisebatch.{part}; " for part in parts)
    program += "import sys; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
