"""The shipped groups against each other: every pair or, with `--all-combinations`, everything."""

import itertools

import numpy as np
import pytest
from PIL import Image

from noisebatch.config.build import CONF

GROUPS = {
    group: sorted({path.stem for path in (CONF / group).glob("*.yaml")} - left_out)
    for group, left_out in {
        "controller": set(),
        "optimizer": set(),
        "model": {"custom"},
        "data": {"cifar10", "fashion_mnist"},  # as digits, once they are loaded
    }.items()
}
READS = {
    "digits": {"cnn", "mlp", "resnet", "timm", "linear"},
    "image_folder": {"cnn", "mlp", "resnet", "timm", "linear"},
    "table": {"mlp", "linear"},
    "svmlight": {"mlp", "linear"},
    "custom": {"mlp", "linear"},
    "text": {"transformer"},
}
SMALL = {
    "cnn": "widths=[4]",
    "mlp": "widths=[8]",
    "resnet": "widths=[4]",
    "transformer": "width=8",
    "timm": "arch=test_resnet model.pretrained=false",
    "linear": "bias=true",
}


def covering():
    """A greedy choice that covers each pair, among runs that can train wherever there is one."""
    seen = set()
    runs = list(itertools.product(*GROUPS.values()))
    order = np.random.default_rng(0).permutation(len(runs))
    for wanted in (True, False):
        for fewest_new in range(6, 0, -1):
            for run in (runs[index] for index in order if makes_sense(*runs[index]) == wanted):
                pairs = set(itertools.combinations(run, 2))
                if len(pairs - seen) >= fewest_new:
                    seen |= pairs
                    yield run


def makes_sense(controller, optimizer, model, data):
    return model in READS[data] and (optimizer != "gd" or controller == "fixed")


@pytest.fixture(scope="session")
def data_settings(tmp_path_factory):
    root, generator = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    for index in range(80):
        (folder := root / "images" / str(index % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(
            folder / f"{index}.png"
        )
    (root / "rows").write_text("".join(f"{i % 2} 1:{i % 7 / 7} 3:{i % 2}\n" for i in range(100)))
    (root / "table").write_text("x,c,y\n" + "".join(f"{i % 7},c{i % 3},{i}.5\n" for i in range(99)))
    (root / "text").write_text("the quick brown fox jumps over the lazy dog\n" * 30)
    return {
        "digits": "",
        "image_folder": f"data.path={root}/images data.image_size=8",
        "svmlight": f"data.path={root}/rows",
        "table": f"data.path={root}/table data.target=y",
        "text": f"data.path={root}/text data.context=8",
        "custom": "data._target_=own.Plane",
    }


def pytest_generate_tests(metafunc):
    everything = metafunc.config.getoption("all_combinations")
    runs = itertools.product(*GROUPS.values()) if everything else covering()
    metafunc.parametrize("run", list(runs), ids=" ".join)


def test_a_combination_trains_or_is_refused_with_the_reason(train, data_settings, run):
    model, data = run[2:]
    choices = " ".join(f"{group}={name}" for group, name in zip(GROUPS, run, strict=True))
    command = (
        f"{choices} {data_settings[data]} model.{SMALL[model]} budget.steps=3 evaluation.times=1"
    )
    outcome = train(command, fails=not makes_sense(*run))
    if makes_sense(*run):
        assert np.isfinite(outcome.column("loss")).sum() == 3
    else:
        assert outcome.status == 2
        assert f"model={model}" in outcome.stderr or "optimizer=gd" in outcome.stderr
