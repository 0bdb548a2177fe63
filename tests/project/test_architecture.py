"""The layers of docs/architecture.md: what may import what, and who may write where."""

import ast
import doctest
import importlib
import inspect
import subprocess
import sys
import tomllib
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from noisebatch.training.learner import Learner

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "src"
TREES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in SOURCE.rglob("*.py")
}
TORCH = {"torch", "numpy"}
CORE = {"tensors", "noise", "control", "optim", "theory"}
APPLICATION = CORE | {"formats", "runs", "config", "data", "models"}
HYDRA = {"hydra", "omegaconf", "yaml"}
# Each part, and the other parts and libraries that it may import. All may import `errors`.
MAY_IMPORT = {
    "errors": set(),
    "theory": {"numpy"},
    "tensors": TORCH | {"psutil"},
    "noise": {"torch", "tensors"},
    "control": {"noise"},
    "optim": TORCH | {"tensors", "theory"},
    "formats": {"numpy", "scipy", "sklearn", "pandas", "tqdm"},
    "integrations": CORE | {"formats", "torch", "lightning", "matplotlib"},
    "hf": {"integrations", "torch", "transformers"},
    "config": HYDRA | {"control", "noise", "runs"},
    "runs": {"formats", "yaml", "filelock", "tensorboard", "tqdm"},
    "data": TORCH
    | {"tensors", "formats", "lightning", "torchvision", "sklearn", "scipy", "PIL"}
    | {"filelock", "tqdm", "pandas"},
    "models": {"torch", "timm", "data"},
    "prediction": TORCH
    | {"tensors", "formats", "runs", "config", "data", "training", "pandas", "scipy", "tqdm"},
    "predict": {"config", "formats", "prediction"},
    "training": APPLICATION
    | TORCH
    | {"lightning", "torchmetrics", "scipy", "PIL", "psutil", "tqdm"},
    "reporting": {"formats", "runs", "numpy", "pandas", "matplotlib", "jinja2"},
    "linear": {
        "theory",
        "formats",
        "runs",
        "numpy",
        "scipy",
        "sklearn",
        "numba",
        "llvmlite",
        "tqdm",
    },
    "train": HYDRA | {"config", "runs", "training"},
    "solve": HYDRA | {"config", "linear"},
    "report": {"config", "reporting"},
}


def imports_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            for inner in (f"{node.module}.{alias.name}" for alias in node.names):
                yield inner if inner in TREES else node.module


def part_of(module):
    return module.removeprefix("noisebatch.").partition(".")[0]


def test_both_forms_of_import_are_seen():
    tree = ast.parse("import a.b\nfrom noisebatch import optim\ndef f(): from c import d")
    assert set(imports_in(tree)) == {"a.b", "noisebatch.optim", "c"}


def test_there_is_no_import_cycle():
    graph = {module: set(imports_in(tree)) & TREES.keys() for module, tree in TREES.items()}
    assert set(TopologicalSorter(graph).static_order()) == set(TREES)


@pytest.mark.parametrize("module", sorted(TREES.keys() - {"noisebatch"}))
def test_a_module_imports_only_what_its_part_may(module):
    used = set(map(part_of, imports_in(TREES[module]))) - sys.stdlib_module_names
    assert used <= MAY_IMPORT[part_of(module)] | {part_of(module), "errors"}


def test_every_library_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    lines = [*project["dependencies"], *extras["timm"], *extras["hf"]]
    declared = {line.partition(">")[0] for line in lines}
    used = {name.partition(".")[0] for tree in TREES.values() for name in imports_in(tree)}
    distributions = packages_distributions()
    for name in used - sys.stdlib_module_names - {"noisebatch"}:
        assert declared & {each.lower() for each in distributions[name]}, name


def test_the_core_runs_without_the_frameworks():
    program = """
import sys, torch, noisebatch
from noisebatch.control import Decider, KalmanController
from noisebatch.optim import SGD

model, decider = torch.nn.Linear(4, 1), Decider(KalmanController(C=16))
optimizer = SGD(model.parameters(), lr=0.1)
for _ in range(5):
    x = torch.randn(decider.batch_size, 4)
    optimizer.zero_grad()
    decider.update(noisebatch.measure_noise(model, torch.nn.MSELoss(), x, x[:, :1]))
    optimizer.step()
assert decider.noise_scale > 0
frameworks = ("lightning", "pytorch_lightning", "hydra", "omegaconf", "transformers", "numba")
assert not [name for name in sys.modules if name.startswith(frameworks)]
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_these_parts_are_free_of_torch():
    parts = ("train", "solve", "predict", "report", "reporting", "linear.run", "control")
    program = "".join(f"import noisebatch.{part}; " for part in parts)
    program += "import sys; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


def foreign_attributes(tree):
    """The attributes of anything but `self`."""
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    own = {node.attr for node in attributes if ast.unparse(node.value) == "self"}
    for node in attributes:
        twin = isinstance(node.value, ast.Name) and node.value.id == "twin" and node.attr in own
        if ast.unparse(node.value) not in ("self", "cls", "super()") and not twin:
            yield node


def test_no_part_assigns_anothers_attributes():
    # These are how torch, Lightning, scikit-learn and logging are spoken to.
    theirs = {"grad", "data", "training", "running_mean", "running_var", "should_stop"}
    theirs |= {"apply", "__kwdefaults__", "fp32_precision", "_broadcast_sigterm_tensor"}
    theirs |= {"n_features_in_", "array_api_support", "multi_class", "propagate", "callbacks"}
    assigned = [
        f"{module}: {ast.unparse(node)}"
        for module, tree in TREES.items()
        for node in foreign_attributes(tree)
        if isinstance(node.ctx, ast.Store) and node.attr not in theirs
        if ast.unparse(node.value) != "ctx"
    ]
    assert assigned == []


def test_private_names_of_torch_are_in_one_file():
    public = {"_replace", "_asdict", "_fields", "_field_defaults", "_target_", "_exit"}
    private = {
        (module, node.attr)
        for module, tree in TREES.items()
        for node in foreign_attributes(tree)
        if node.attr[0] == "_" and not node.attr.endswith("__") and node.attr not in public
        if not module.endswith(("tensors.private", "lightning.internals"))
    }
    assert private == {("noisebatch.training.cluster.strategy", "_broadcast_sigterm_tensor")}


def test_folders_and_the_training_step_stay_small():
    assert len(list((SOURCE / "noisebatch").glob("*.py"))) <= 8
    for folder in (f for top in ("src", "tests", "benchmarks") for f in (ROOT / top).glob("**/")):
        assert len(list(folder.glob("*.py"))) <= 18, folder
    for part in (Learner.training_step, inspect.get_annotations(Learner.__init__)["resizer"]):
        assert len(inspect.getsourcelines(part)[0]) <= 42


@pytest.mark.parametrize("module", [m for m, tree in TREES.items() if ">>>" in ast.dump(tree)])
def test_the_examples_in_docstrings_run(module):
    assert doctest.testmod(importlib.import_module(module)).failed == 0
