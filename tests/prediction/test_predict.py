"""From a finished run to CSV, and the loaded model's `predict_proba`."""

import io
import os
import re
from functools import partial
from pathlib import Path

import numpy as np
import own
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from support.runs import BLOBS
from tqdm import tqdm

import noisebatch
from noisebatch.errors import InputError
from noisebatch.predict import main

TABLE = "data=table data.path=homes.csv model.widths=[16] optimizer.lr=0.03 budget.steps=80"
LINEAR = TABLE.replace("model.widths=[16]", "model=linear")


@pytest.fixture
def homes(tmp_path):
    random = np.random.default_rng(0)
    size, town = random.uniform(20, 200, 300).round(1), random.choice(["Bonn", "Köln"], 300)
    frame = pd.DataFrame({"id": [f"{n:04}" for n in range(300)], "size": size, "town": town})
    frame["price"] = 3000 * size + 100_000.5 * (town == "Köln")
    frame["kind"] = np.where(size > 110, "=big()", "small")
    frame.to_csv(tmp_path / "homes.csv", index=False)
    return frame


def test_a_table_to_classes(train, predict, homes):
    run = train(f"{TABLE} data.target=kind data.ignore=[price]")
    homes.loc[1, "id"] = "@SUM(A1)"
    homes[["town", "size", "id"]].to_csv("new.csv", sep=";", decimal=",", index=False)
    rows = pd.DataFrame(predict(run.folder, "new.csv"))
    assert list(rows) == ["file", "line", "id", "prediction", "p(=big())", "p(small)"]
    assert rows.iloc[:2, :3].to_numpy().tolist() == [
        ["new.csv", "2", "0000"],
        ["new.csv", "3", "'@SUM(A1)"],
    ]
    assert (rows.prediction == homes.kind.replace("=big()", "'=big()")).mean() > 0.95
    model = noisebatch.load_model(run.folder)
    for inputs in (homes, "homes.csv", homes[["size", "town"]].to_numpy().tolist()):
        chances = model.predict_proba(inputs)
        np.testing.assert_allclose(chances, rows.iloc[:, -2:].astype(float), atol=1e-6)
    np.testing.assert_allclose(chances.sum(1), 1)


@pytest.mark.parametrize(("longest", "unit", "spent"), [(240, "steps", 30), (239, "samples", 2400)])
def test_a_table_needs_only_its_target(train, homes, monkeypatch, longest, unit, spent):
    monkeypatch.setattr("noisebatch.training.budget.TABLE_STEPS", 30)
    monkeypatch.setattr("noisebatch.training.budget.LONG_TABLE", longest)
    run = train("data=table data.path=homes.csv data.target=kind")
    assert run.summary[unit] == spent and run.summary["test_accuracy"] > 0.9
    assert run.stderr.startswith("warning: ") and "identifier" in run.stderr


@pytest.mark.parametrize("command", [TABLE, LINEAR, f"{LINEAR} optimizer=svrg optimizer.lr=null"])
def test_a_table_to_amounts_in_their_own_units(train, predict, homes, command):
    run = train(f"{command} data.target=price data.ignore=[kind] data.test_path=homes.csv")
    errors = [float(row["prediction"]) for row in predict(run.folder, "homes.csv")] - homes.price
    assert run.summary["test_rmse"] == pytest.approx(np.sqrt((errors**2).mean()), rel=1e-3)
    assert run.summary["test_rmse"] < homes.price.std() / 10
    with pytest.raises(InputError, match="no probabilities"):
        noisebatch.load_model(run.folder).predict_proba(homes)


def test_faulty_input_is_one_line_and_loses_nothing(train, predict, homes, capfd):
    run = train(f"{TABLE} data.target=kind budget.steps=2")
    for content, message in {
        "size,town\n1,Bonn\n": "no column price",
        "size,town,price\nbig,Bonn,1\n": "line 2: 'big' in the column size is not a number",
        "size;town;price\n1.234;Bonn;1\n": "data.decimal",
    }.items():
        Path("new.csv").write_text(content)
        assert message in predict(run.folder, "new.csv", "--out", "out.csv", fails=True)
    assert not list(Path().glob("out.csv*"))
    assert len(predict(run.folder, "new.csv", "data.decimal=comma")) == 1
    before = Path("homes.csv").read_bytes()
    assert "--out" in predict(run.folder, "new.csv", "--out", "homes.csv", fails=True)
    assert Path("homes.csv").read_bytes() == before
    assert "does not exist" in predict(run.folder, "nowhere.csv", fails=True)
    assert "not a run folder" in predict(".", "homes.csv", fails=True)
    Path("new.csv").write_text("size,town,price\n,Ulm,1\n")
    for _ in range(2):
        assert main([str(run.folder), "new.csv", "--out", "out.csv"]) == 0
    assert len(pd.read_csv("out.csv")) == 1
    assert re.match("warning: new.csv: .* town, .* nothing of Ulm", capfd.readouterr().err)


@pytest.mark.parametrize("header", [True, False])
def test_a_file_with_no_header_is_matched_by_its_number_of_columns(train, predict, homes, header):
    homes = homes[["kind", "size", "price", "id"]]
    homes.to_csv("homes.csv", index=False, header=header)
    target = "data.target=kind" if header else "data.target=0 data.header=false"
    run = train(f"{TABLE} {target} budget.steps=2")
    expected = [row["p(small)"] for row in predict(run.folder, "homes.csv")]
    for names in (list(homes), ["size", "price", "id"], ["size", "price"]):
        homes[names].to_csv("new.csv", index=False, header=False)
        rows = predict(run.folder, "new.csv", "data.header=false")
        assert [row["p(small)"] for row in rows] == expected
    homes[["size"]].to_csv("new.csv", index=False, header=False)
    assert "3 values, not of 1" in predict(run.folder, "new.csv", "data.header=false", fails=True)


def test_new_rows_may_have_their_own_word_for_missing(train, predict, homes):
    run = train(f"{TABLE} data.target=kind data.ignore=[price] budget.steps=2")
    Path("new.csv").write_text("size,town\nunknown,Bonn\n,Bonn\n")
    assert "data.missing" in predict(run.folder, "new.csv", fails=True)
    first, second = predict(run.folder, "new.csv", "data.missing=[tbd, unknown]")
    assert first["p(small)"] == second["p(small)"]


def test_out_spares_labels_and_pipes(train, predict, homes):
    run = train(f"{TABLE} data.target=kind budget.steps=2")
    Path("labels.csv").write_text("file,label\na.png,cat\n")
    os.mkfifo("pipe")
    for out in ("labels.csv", "pipe"):
        assert "--out" in predict(run.folder, "homes.csv", "--out", out, fails=True)
    assert Path("pipe").is_fifo() and "cat" in Path("labels.csv").read_text()


class Terminal(io.TextIOWrapper):
    def __init__(self):
        super().__init__(io.BytesIO(), "utf-8", write_through=True)

    def isatty(self):
        return True


@pytest.mark.parametrize("on_screen", [True, False])
def test_a_bar_is_drawn_unless_the_rows_are(train, homes, monkeypatch, on_screen):
    run = train(f"{TABLE} data.target=kind budget.steps=2")
    monkeypatch.setattr("noisebatch.formats.files.BAR_DELAY", 1e-9)
    monkeypatch.setattr("noisebatch.formats.files.tqdm", partial(tqdm, mininterval=0, miniters=1))
    monkeypatch.setattr("sys.stderr", bars := Terminal())
    monkeypatch.setattr("sys.stdout", rows := Terminal())
    rows.buffer.isatty = lambda: on_screen
    assert main([str(run.folder), "homes.csv"]) == 0
    drawn = bars.buffer.getvalue().decode()
    assert "Reading homes.csv: 100%" in drawn
    assert ("Predicting: 100%" in drawn) != on_screen


@pytest.fixture
def photos(tmp_path):
    for name, level in (("dark", 30), ("light", 220)):
        (folder := tmp_path / "photos" / name).mkdir(parents=True)
        for index in range(10):
            Image.new("RGB", (12, 8), (level + index,) * 3).save(folder / f"{index}.png")


def test_files_and_folders_of_images(train, predict, photos):
    run = train("data=image_folder data.path=photos model=linear budget.steps=20")
    rows = predict(run.folder, "photos/light/3.png", "photos")
    assert [row["prediction"] for row in rows] == ["light", *["dark"] * 10, *["light"] * 10]
    assert all(row["prediction"] in row["file"] for row in rows)
    Path("photos/dark/0.png").write_text("damaged")
    assert "0.png" in predict(run.folder, "photos", fails=True)


def test_a_timm_model_gets_the_images_that_it_expects(train, predict, photos):
    command = "data=image_folder data.path=photos model=timm model.pretrained=false budget.steps=2"
    run = train(f"{command} model.arch=test_resnet.r160_in1k")
    spec = noisebatch.load_model(run.folder).spec
    assert (spec.input_shape, spec.mean, spec.outputs) == ([3, 160, 160], [0.5] * 3, 2)
    assert len(predict(run.folder, "photos")) == 20
    run = train(f"{command} model.arch=test_resnet data.image_size=32 data.mean=[0.1] data.std=[2]")
    inputs = noisebatch.load_model(run.folder).preprocess(torch.ones(1, 3, 32, 32))
    torch.testing.assert_close(inputs, torch.full((1, 3, 32, 32), 0.45))
    assert "model.arch=nonesuch" in train(f"{command} model.arch=nonesuch", fails=True).stderr


def test_a_pretrained_models_last_layer_is_fitted_first(train, photos, monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda arch, _, **sizes: create(arch, **sizes))
    command = "data=image_folder data.path=photos data.image_size=32 model=timm"
    run = train(f"{command} model.arch=test_resnet optimizer.lr=1e-12")
    assert run.summary["samples"] == 5 * 16
    assert run.column("loss")[0] < 0.1 and run.summary["test_accuracy"] == 1
    assert run.weights["bn1.num_batches_tracked"] == 0


@pytest.mark.parametrize("last", [3, 5000], ids=["dense", "sparse"])
def test_svmlight_rows_need_no_label(train, predict, last):
    Path("a.svm").write_text(f"-1 1:1\n+1 2:1 {last}:1\n" * 20)
    run = train("data=svmlight data.path=a.svm budget.steps=20")
    Path("new.svm").write_text("# a note\n2:1\n0 1:1 9999:1\n")
    rows = predict(run.folder, "new.svm")
    assert [(row["line"], row["prediction"]) for row in rows] == [("2", "1"), ("3", "-1")]
    Path("new.svm").write_text("0:1\n")
    assert "count its features from 0" in predict(run.folder, "new.svm", fails=True)


def test_each_line_of_text_gets_its_next_character(train, predict):
    Path("a.txt").write_text("abc=" * 200)
    small = "data.context=6 model.width=16 model.depth=1 optimizer=adamw optimizer.lr=0.02"
    run = train(f"data=text data.path=a.txt {small} budget.steps=30")
    Path("new.txt").write_text("ab\n\nabc=abc=abc\n=\n")
    rows = [(row["text"], row["prediction"]) for row in predict(run.folder, "new.txt")]
    assert rows == [("ab", "c"), ("bc=abc", "'="), ("'=", "a")]
    Path("new.txt").write_text("a\nz")
    assert "line 2" in predict(run.folder, "new.txt", fails=True)


def test_a_model_of_ones_own_takes_arrays_lists_and_frames(train, predict, monkeypatch):
    run, x = train(f"{BLOBS} budget.steps=5"), own.blobs().tensors[0]
    model = noisebatch.load_model(run.folder)
    monkeypatch.setattr("noisebatch.prediction.examples.LARGEST_BATCH", 64)
    for inputs in (x, x.tolist(), pd.DataFrame(x.numpy())):
        np.testing.assert_allclose(model.predict_proba(inputs), model(x).softmax(1).detach(), 1e-5)
    np.save("x.npy", x)
    assert [row["prediction"] for row in predict(run.folder, "x.npy")] == model.predict(x)
