"""The report, checked on small run folders whose figures can be worked out by hand."""

import csv
import json
import math
import subprocess
import sys
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from noisebatch.formats.files import write_json
from noisebatch.report import main
from noisebatch.reporting import compact_table, draw_figure, load_configurations, summary_table
from noisebatch.reporting.build import plan_figures
from noisebatch.reporting.curves import pooled_curves
from noisebatch.reporting.names import name_all
from noisebatch.reporting.settings import settings_of
from noisebatch.reporting.table import as_csv
from noisebatch.runs.folder import RunFolder


def write_run(
    path: Path,
    config: dict[str, Any] | None = None,
    summary: dict[str, Any] | None = None,
    steps: int = 4,
    metric: str = "accuracy",
    **columns: list[Any],
) -> Path:
    """A finished run of batches of 10, unless the arguments say otherwise."""
    folder = RunFolder(path)
    folder.write_config({"controller": {"name": "variance"}, "seed": 0} | (config or {}), [])
    base = {"format": 1, "status": "finished", "reason": None, "metric": metric}
    write_json(folder.summary, base | (summary or {}))
    step = list(range(1, steps + 1))
    history = {
        "step": step,
        "samples": [10 * s for s in step],
        "grad_evals": [10 * s for s in step],
        "seconds": [s / 2 for s in step],
        "loss": [1 / s for s in step],
        metric: [s / (steps + 1) for s in step],
        "grad_variance": [2] * steps,
        "snr": [0.1 * s for s in step],
        "noise_scale": [30] * steps,
        "batch_size": [10] * steps,
        "val_loss": [None] * (steps - 1) + [0.5],
        f"val_{metric}": [None] * (steps - 1) + [0.75],
    } | columns
    with folder.metrics.open("w", newline="") as file:
        csv.writer(file).writerows([history, *zip(*history.values(), strict=False)])
    return path


def rows_of(*folders: Path) -> list[dict[Any, Any]]:
    return summary_table(load_configurations(folders)).to_dict("records")


def names(*configs: dict[str, Any]) -> list[str]:
    return name_all([settings_of(config) for config in configs])


def test_the_reference_study_has_short_names_in_numeric_order(tmp_path: Path) -> None:
    controllers = [{"name": "fixed", "batch_size": size} for size in (128, 32, 512)]
    for rule in ("variance", "raw"):
        controllers += [{"name": rule, "batch_size": 64, "C": C} for C in (200.0, 100.0, 50.0)]
    for index, controller in enumerate(controllers):
        controller["_target_"] = f"noisebatch.control.{controller['name']}"
        write_run(tmp_path / str(index), {"controller": controller})
    assert [row["name"] for row in rows_of(tmp_path)] == [
        *(f"fixed batch_size={size}" for size in (32, 128, 512)),
        *(f"{rule} C={C}" for rule in ("raw", "variance") for C in (50, 100, 200)),
    ]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (
            {"optimizer": {"name": "sgd", "lr": 0.05, "momentum": 0.9}},
            {"optimizer": {"name": "adamw", "lr": 0.001}},
            ["optimizer=sgd", "optimizer=adamw"],
        ),
        (
            {"model": {"name": "custom", "_target_": "my.Net"}},
            {"model": {"name": "cnn", "_target_": "noisebatch.models.CNN"}},
            ["model=my.Net", "model=cnn"],
        ),
        (
            {"model": {"name": "cnn", "_target_": "a.Net"}},
            {"model": {"name": "cnn", "_target_": "b.Net"}},
            ["model._target_=a.Net", "model._target_=b.Net"],
        ),
        (
            {"model": {"name": "mlp"}},
            {"model": {"name": "mlp", "dropout": 0.1}},
            ["run", "dropout=0.1"],
        ),
        (
            {"budget": {"steps": 300, "seconds": None}},
            {"budget": {"steps": None, "seconds": 300.0}},
            ["budget=300 steps", "budget=300 seconds"],
        ),
        (
            {"data": {"size": 1}, "model": {"size": 1}},
            {"data": {"size": 2}, "model": {"size": 2}},
            ["data.size=1 model.size=1", "data.size=2 model.size=2"],
        ),
        ({"data": {"tag": 1}}, {"data": {"tag": "1"}}, ["tag=1", 'tag="1"']),
        ({"lr": 0.1}, {"lr": 0.10000001}, ["lr=0.1", "lr=0.10000001"]),
    ],
)
def test_names(first: dict[str, Any], second: dict[str, Any], expected: list[str]) -> None:
    assert names(first, second) == expected


def test_a_row_matches_hand_computation(tmp_path: Path) -> None:
    summary = {"val_accuracy": 0.8, "test_accuracy": 0.7, "test_loss": 0.9, "train_seconds": 61}
    ramp = list(range(1, 121))
    variance = [None] * 40 + ramp[40:]
    write_run(tmp_path, None, summary, 120, loss=ramp, batch_size=ramp, grad_variance=variance)
    expected = {
        "steps": 120,
        "samples": 1200,
        "grad_evals": 1200,
        "seconds": 61,
        "final_loss": 120,
        "mean_loss": 60.5,
        "final_accuracy": 120 / 121,
        "mean_batch_size": 60.5,
        "batch_size_first_50": 25.5,
        "batch_size_last_50": 95.5,
        "grad_variance_first_50": 45.5,
        "grad_variance_last_50": 95.5,
        "snr_first_50": 2.55,
        "snr_last_50": 9.55,
        "noise_scale": 30,
        "val_loss": 0.5,
        "val_accuracy": 0.8,
        "test_loss": 0.9,
        "test_accuracy": 0.7,
    }
    [row] = rows_of(tmp_path)
    assert {key: row[key] for key in expected} == pytest.approx(expected)


def test_finished_seeds_are_pooled_and_others_stand_alone(tmp_path: Path) -> None:
    for seed, accuracy in enumerate((0.6, 0.7, 0.8)):
        config = {"seed": seed, "resume": f"run{seed}", "checkpoint": {"every_steps": seed}}
        scale = [30, 30, 30, "inf" if seed == 0 else 30]
        write_run(
            tmp_path / "a" / str(seed), config, {"test_accuracy": accuracy}, noise_scale=scale
        )
    write_run(tmp_path / "b", {"seed": 3}, {"status": "diverged", "reason": "the loss is nan"})
    table = summary_table(load_configurations([tmp_path, tmp_path / "a" / ".." / "a" / "0"]))
    pooled, diverged = table.to_dict("records")
    assert (pooled["seeds"], pooled["seed"], pooled["noise_scale"]) == (3, "0 1 2", math.inf)
    assert (pooled["test_accuracy"], pooled["test_accuracy_std"]) == pytest.approx((0.7, 0.1))
    assert (diverged["status"], diverged["reason"]) == ("diverged", "the loss is nan")
    assert "70.0 ± 10.0%" in compact_table(table)
    assert "variance (seed 3, diverged)" in compact_table(table)


@pytest.mark.parametrize("has_summary", [True, False])
def test_a_killed_run_is_read_from_its_whole_lines(tmp_path: Path, has_summary: bool) -> None:
    stale = {"status": "interrupted", "steps": 1, "train_seconds": 0.5, "val_rmse": 9}
    folder = RunFolder(write_run(tmp_path, summary=stale, metric="rmse"))
    folder.metrics.write_bytes(folder.metrics.read_bytes() + b"5,5")
    if not has_summary:
        folder.summary.unlink()
    [row] = rows_of(tmp_path)
    shown = [row[key] for key in ("status", "steps", "samples", "seconds", "val_rmse")]
    assert shown == ["interrupted", 4, 40, 2, 0.75]


@pytest.mark.parametrize("content", ["", "step,sam", "step,samples,loss\n"])
def test_a_run_killed_before_its_first_step_is_listed(tmp_path: Path, content: str) -> None:
    RunFolder(write_run(tmp_path, summary={"status": "interrupted"})).metrics.write_text(content)
    assert main([str(tmp_path)]) == 0
    assert rows_of(tmp_path)[0]["steps"] == 0


def test_seeds_are_averaged_at_equal_x_where_all_have_data(tmp_path: Path) -> None:
    write_run(tmp_path / "0", {"seed": 0}, steps=3, samples=[10, 20, 30], loss=[1, 2, 3])
    write_run(tmp_path / "1", {"seed": 1}, steps=2, samples=[15, 45], loss=[3, 9])
    [configuration] = load_configurations([tmp_path])
    [curve] = pooled_curves(configuration.runs, "loss", "samples", 300)
    assert curve.x.tolist() == [15, 20, 30]
    assert curve.y == pytest.approx([2.25, 3, 4.5])
    assert curve.deviation == pytest.approx(np.array([1.5, 2, 3]) / math.sqrt(2))
    apart = pooled_curves(configuration.runs, "val_loss", "samples", 300)
    assert [curve.x.tolist() for curve in apart] == [[30], [45]]


def test_long_curves_are_thinned_to_medians(tmp_path: Path) -> None:
    write_run(tmp_path, steps=9, noise_scale=[1, "inf", 2, 4, 5, 6, "inf", "inf", 7])
    [curve] = pooled_curves(load_configurations([tmp_path])[0].runs, "noise_scale", "step", 3)
    assert (curve.x.tolist(), curve.y.tolist()) == ([1, 2, 5, 8], [1, 2, 5, math.inf])


def test_wild_values_do_not_stretch_the_axes(tmp_path: Path) -> None:
    write_run(tmp_path / "steady", {"lr": 1})
    write_run(tmp_path / "trap", {"lr": 2}, snr=[0.1, 0.2, 1e9, 1e9], grad_variance=[2, 2, 0, 0])
    write_run(tmp_path / "blown", {"lr": 3}, loss=[1, 1e3, 1e6, 1e9])
    wild = [1, 1e10, 1e30, 1e300]
    write_run(tmp_path / "gone", {"lr": 4}, {"status": "diverged"}, loss=wild, grad_variance=wild)
    panels = [("loss", "step"), ("snr", "step"), ("grad_variance", "step")]
    figure = draw_figure(load_configurations([tmp_path]), panels)
    limits = [limit for axes in figure.axes for limit in axes.get_ylim()]
    assert limits == pytest.approx([0.25, 1, 0.1, 0.4, 1, 2], rel=0.1)
    assert "lr=4 (1 diverged)" in [text.get_text() for text in figure.legends[0].get_texts()]
    draw_figure(load_configurations([tmp_path / "gone"]), panels).savefig(BytesIO())


def test_mixed_metrics_get_a_figure_each_and_keep_their_colours(tmp_path: Path) -> None:
    write_run(tmp_path / "a", {"data": {"name": "a"}})
    assert ("loss", "grad_evals") not in plan_figures(load_configurations([tmp_path]))["loss"]
    write_run(tmp_path / "b", {"data": {"name": "b"}}, metric="rmse", grad_evals=[20, 40, 60, 80])
    configurations = load_configurations([tmp_path])
    plan = plan_figures(configurations)
    assert "val_accuracy" in plan
    assert [x for _, x in plan["val_rmse"]] == ["step", "samples", "grad_evals", "seconds"]
    both, alone = draw_figure(configurations, [("loss", "step"), ("val_rmse", "step")]).axes
    colours = [line.get_color() for line in (*both.lines, *alone.lines)]
    assert colours[0] != colours[1] == colours[2]


def test_users_text_is_neither_mathtext_nor_a_formula(tmp_path: Path) -> None:
    write_run(tmp_path / "a", {"=key": r"$\nope$"}, {"test_loss": -1}, metric=r"$\nope$")
    write_run(tmp_path / "b", {"=key": 2}, {"status": "diverged", "reason": "@SUM(A1)"})
    configurations = load_configurations([tmp_path])
    draw_figure(configurations, [(r"val_$\nope$", "step")]).savefig(BytesIO())
    rows = csv.DictReader(as_csv(summary_table(configurations)).splitlines())
    by_status = {row["status"]: row for row in rows}
    assert by_status["diverged"]["name"] == "'=key=2"
    assert by_status["diverged"]["reason"] == "'@SUM(A1)"
    assert by_status["finished"]["test_loss"] == "-1.0"


def test_the_command_writes_a_self_contained_page_beside_the_run(
    tmp_path: Path, capsys: pytest.CaptureFixture[str]
) -> None:
    write_run(tmp_path, {"data": {"path": "<b>été</b>"}}, metric="a/<b>")
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    assert main([str(tmp_path), "--out", str(tmp_path)]) == 0
    assert all(file.read_bytes() == content for file, content in before.items())
    assert str(tmp_path / "report.html") in capsys.readouterr().out
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<b>" not in page
    assert "&lt;b&gt;été" in page
    assert page.count("src=") == page.count('src="data:image/png') == 7
    assert len(list(tmp_path.glob("*.png"))) == 7
    assert (tmp_path / "summary.csv").is_file()


def test_default_output_folders(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    write_run(Path("a"), steps=0)
    write_run(Path("b"), steps=0)
    assert main(["a"]) == main(["a", "b"]) == 0
    assert sorted(Path().rglob("report.html")) == [
        Path("a/report/report.html"),
        Path("outputs/report/report.html"),
    ]


@pytest.mark.parametrize(
    ("file", "content"),
    [
        (".hydra/config.yaml", "a: [\nb: }"),
        (".hydra/config.yaml", ""),
        ("metrics.csv", "step,loss\n1,abc\n"),
        ("metrics.csv", "epoch\n1\n"),
        ("summary.json", "{"),
        ("summary.json", json.dumps({"status": "lost"})),
        ("report", "a file where the report would go"),
    ],
)
def test_a_bad_file_is_named_in_one_line(
    tmp_path: Path, capsys: pytest.CaptureFixture[str], file: str, content: str
) -> None:
    (write_run(tmp_path) / file).write_text(content)
    assert main([str(tmp_path)]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert str(tmp_path / file) in line


@pytest.mark.parametrize(("folder", "message"), [(".", "no runs in"), ("no", "is not a folder")])
def test_a_folder_without_runs_is_refused(
    tmp_path: Path, capsys: pytest.CaptureFixture[str], folder: str, message: str
) -> None:
    assert main([str(tmp_path / folder)]) == 2
    assert message in capsys.readouterr().err


def test_help_needs_no_pandas_and_reports_need_no_torch() -> None:
    code = (
        "import sys, contextlib, noisebatch.report\n"
        "with contextlib.suppress(SystemExit): noisebatch.report.main(['--help'])\n"
        "assert 'pandas' not in sys.modules\n"
        "import noisebatch.reporting\n"
        "assert 'torch' not in sys.modules\n"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_a_band_is_one_deviation_wide_and_breaks_at_an_infinite_value(tmp_path: Path) -> None:
    for seed, scales in enumerate([[10, 12, "inf", 14], [12, 14, 13, 16]]):
        write_run(tmp_path / str(seed), {"seed": seed}, noise_scale=scales)
    [axes] = draw_figure(load_configurations([tmp_path]), [("noise_scale", "step")]).axes
    bands, marks = axes.collections
    first, last = (path.vertices for path in bands.get_paths())
    assert (set(first[:, 0]), set(last[:, 0])) == ({1, 2}, {4})
    assert first[1:3, 1] == pytest.approx([13 - 2**0.5, 13 + 2**0.5])
    assert marks.get_offsets().tolist() == [[3, axes.get_ylim()[1]]]


def test_long_numbers_are_rounded_in_names_while_they_stay_apart(tmp_path: Path) -> None:
    for index, l2 in enumerate([1 / 270, 1 / 3, 0.33333333301]):
        write_run(tmp_path / str(index), {"l2": l2})
    names = [each.name for each in load_configurations([tmp_path])]
    assert names == ["l2=0.003704", "l2=0.33333333301", "l2=0.3333333333333333"]
