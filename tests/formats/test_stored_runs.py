"""What earlier versions stored. Never regenerate it: a new format adds its own."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from support.lightning_job import Classifier, fit, loader
from support.runs import SMALL, Outcome
from torch.utils.data import DataLoader, Subset

import noisebatch
from noisebatch.config.build import CONF, built_in_target
from noisebatch.errors import InputError
from noisebatch.formats.migrations import current_settings
from noisebatch.reporting import write_report
from noisebatch.runs.folder import RunFolder

STORED = Path(__file__).parent / "stored"
PAIRS = sorted(path.parent for path in STORED.glob("*/*/interrupted"))


@pytest.mark.parametrize("stored", PAIRS, ids=lambda path: f"{path.parent.name} {path.name}")
def test_they_resume_load_and_report(stored, train, tmp_path):
    runs = shutil.copytree(stored, tmp_path / "runs")
    statuses = write_report([runs], tmp_path / "report").table.status
    assert sorted(statuses) == ["finished", "interrupted"]
    finished = Outcome(runs / "finished")
    resumed = train(f"resume={runs / 'interrupted'}", folder=runs / "interrupted")
    assert resumed.column("batch_size") == finished.column("batch_size")
    # Format 1 calibrated BatchNorm by another method. Its ratio is carried over, and then moves on.
    is_calibrated = RunFolder(finished.folder).read_config()["model"].get("batch_norm")
    alike, close = (slice(6), 0.05) if is_calibrated else (slice(None), 1e-6)
    for name in ("lr", "grad_variance"):
        assert resumed.column(name)[alike] == pytest.approx(finished.column(name)[alike], rel=close)
    rtol, atol = (1e-4, 1e-5) if is_calibrated else (1e-6, 1e-8)
    for name in ("loss", "grad_evals"):
        assert resumed.column(name) == pytest.approx(finished.column(name), rel=rtol)
    loaded = noisebatch.load_model(finished.folder).network.state_dict()
    torch.testing.assert_close(loaded, resumed.weights, rtol=rtol, atol=atol)
    again = train(f"resume={finished.folder}", folder=finished.folder)
    assert again.summary["val_loss"] == pytest.approx(resumed.summary["val_loss"], rel=rtol)


@pytest.mark.parametrize("name", ["photos", "amounts"])
def test_they_keep_the_preprocessing_that_they_were_trained_with(name, train, predict):
    """Long and dim 16-bit images, and real targets, which a new run would each treat otherwise."""
    runs = shutil.copytree(STORED / "format1" / name, Path("runs"))
    inputs, outputs = json.loads((runs / "outputs.json").read_text()).values()
    later = train(f"init_from={runs}/finished optimizer.lr=1e-30")
    for folder in (runs / "finished", later.folder):
        given = noisebatch.load_model(folder)(np.array(inputs))
        np.testing.assert_allclose(given.detach(), outputs, rtol=1e-5)
    if name == "amounts":  # its features count from 0, which format 1 did not store
        rows = predict(runs / "finished", runs / "rows.svm")[:3]
        np.testing.assert_allclose([[float(row["prediction"])] for row in rows], outputs)


def test_format_1_has_every_controller_and_optimizer():
    configs = [RunFolder(pair / "finished").read_config() for pair in PAIRS]
    names = {config[group]["name"] for config in configs for group in ("controller", "optimizer")}
    assert names >= {"variance", "auto", "kalman", "pid", "curvature", "raw", "fixed"}
    assert names >= {"sgd", "adamw", "sam", "svrg", "saga", "katyusha", "fista", "gd"}


@pytest.mark.parametrize(
    ("group", "target", "option"),
    [
        ("data", "data.sparse.load", "svmlight"),
        ("data", "data.image_folder.load", "image_folder"),
        ("data", "data.text.load", "text"),
        ("data", "data.downloads.cifar10", "cifar10"),
        ("data", "data.downloads.fashion_mnist", "fashion_mnist"),
        ("model", "models.transformer.Transformer", "transformer"),
        ("schedule", "training.schedules.Convex", "convex"),
        ("schedule", "training.schedules.StronglyConvex", "strongly_convex"),
    ],
)
def test_the_other_modules_that_format_1_named_become_options(group, target, option):
    stored = {group: {"name": option, "_target_": f"noisebatch.{target}"}}
    assert current_settings(stored, "")[group] == {"name": option}
    assert built_in_target(group, option) is not None


def test_an_old_run_pools_with_a_new_seed_of_it(train, tmp_path):
    old = shutil.copytree(STORED / "format1/fixed_gd/finished", tmp_path / "runs/old")
    overrides = yaml.safe_load(RunFolder(old).overrides.read_text())
    train(" ".join(overrides), "seed=1", folder=tmp_path / "runs/new")
    assert list(write_report([tmp_path / "runs"], tmp_path / "report").table.seeds) == [2]


def test_a_new_run_stores_no_name_that_a_move_could_break(train):
    folder = RunFolder(train(f"{SMALL} budget.steps=2").folder)
    assert "noisebatch." not in folder.config.read_text()
    checkpoint = torch.load(folder.checkpoint, weights_only=True)
    assert all(key.islower() for key in (*checkpoint, *checkpoint["callbacks"]))


def test_an_options_file_is_named_as_the_option_is():
    for path in CONF.glob("*/*.yaml"):
        node = yaml.safe_load(path.read_text())
        assert node.get(path.parent.name, node).get("name", path.stem) == path.stem


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("monitor", lambda: noisebatch.NoiseMonitor(4, every=1, smoothing=0.8, per_layer=True)),
        ("monitor", lambda: noisebatch.NoiseMonitor(4, every=1)),
        (
            "adaptive",
            lambda: noisebatch.AdaptiveBatch(16, micro_batch=4, coupling="none", join=False),
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:You're resuming")
def test_a_users_own_checkpoint_goes_on_as_it_would_have(name, make):
    early, callback = STORED / f"format1/callbacks/{name}_step8.ckpt", make()
    batches = DataLoader(Subset(loader(8, 256).dataset, [*range(64, 256), *range(64)]), 8)
    fit(module := Classifier(), batches, callback, ckpt_path=early, precision=64, max_steps=17)
    fit(whole := Classifier(), loader(8, 256), unbroken := make(), precision=64, max_steps=17)
    torch.testing.assert_close(module.state_dict(), whole.state_dict())
    assert callback.decider.steps == unbroken.decider.steps
    assert callback.noise_scale == pytest.approx(unbroken.noise_scale)
    assert callback.reading.grad_variance == pytest.approx(unbroken.reading.grad_variance)


def test_what_a_newer_version_wrote_is_refused(train):
    folder = RunFolder(train(f"{SMALL} budget.steps=2").folder)
    torch.save(torch.load(folder.checkpoint) | {"format": 99}, folder.checkpoint)
    assert "newer noisebatch" in train(f"resume={folder.path}", fails=True).stderr
    folder.config.write_text(folder.config.read_text().replace("format: 2", "format: 99"))
    with pytest.raises(InputError, match="newer noisebatch"):
        noisebatch.load_model(folder.path)


def test_a_solved_run_is_reported_and_not_taken_for_a_training_run(train, tmp_path):
    solved = shutil.copytree(STORED / "format1/solved", tmp_path / "solved")
    assert list(write_report([solved], tmp_path / "report").table.status) == ["finished"]
    assert "coefficients.npz" in train(f"resume={solved}", fails=True).stderr
    with pytest.raises(ValueError, match=r"coefficients\.npz"):
        noisebatch.load_model(solved)


def test_one_pass_was_another_name_for_auto():
    assert current_settings({"noise": {"engine": "one_pass"}}, "")["noise"] == {"engine": "auto"}
