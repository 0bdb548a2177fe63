"""A table gives the clean file's result however it was saved, or a refusal that names the cause."""

import gzip
import re
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
import torch

from noisebatch.data.sources import table
from noisebatch.data.splits import Holdout
from noisebatch.errors import InputError

RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "size": RANDOM.normal(1500, 900, 60).round(2),
        "rooms": RANDOM.integers(1, 6, 60),
        "town": RANDOM.choice(["Köln", "New York, NY", "None", "St John's"], 60),
        "built": pd.date_range("2020-01-05", periods=60, freq="5D").strftime("%Y-%m-%d"),
        "lift": RANDOM.random(60) < 0.5,
        "kind": RANDOM.choice(["flat", "house"], 60),
    }
)
CLEAN = FRAME.to_csv(index=False, lineterminator="\n")
HEADER, *ROWS = CLEAN.splitlines(keepends=True)


def load(tmp_path, content, target="kind", name="homes.csv", holdout=None, **options):
    path = tmp_path / name
    if content is not None:
        content = content.to_csv(index=False) if isinstance(content, pd.DataFrame) else content
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return table.load(holdout or Holdout(), str(path), target, missing=["NA", "?"], **options)


def everything(splits):
    return [next(split.batches(10**6))[:2] for split in splits.by_name.values()]


def kinds(splits):
    return {column["name"]: column["kind"] for column in splits.spec.columns}


def changed(column, change, **options):
    return FRAME.assign(**{column: FRAME[column].map(change)}).to_csv(index=False, **options)


def with_cell(column, row, value):
    frame = FRAME.astype({column: object})
    frame.loc[row, column] = value
    return frame


def day(form):
    return lambda date: pd.Timestamp(date).strftime(form)


SAVED = {
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "tabs": FRAME.to_csv(index=False, sep="\t"),
    "semicolons and decimal commas": "sep=;\n" + FRAME.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "all quoted": FRAME.to_csv(index=False, quoting=1),
    "title": "Homes, by kind\nkind,,,,,\n\n" + CLEAN,
    "empty rows": HEADER + "\n,,,,,\n".join(ROWS) + "  \n",
    "empty columns": "".join(f",{line[:-1]},,\n" for line in (HEADER, *ROWS)),
    "trailing commas": HEADER + "".join(ROWS).replace("\n", ",\n"),
    "header again": "".join([HEADER, *ROWS[:9], HEADER, *ROWS[9:]]),
    "note and total": CLEAN + "Total,180,,,,60\nSource: the land register\n",
    "spaces": HEADER.upper().replace("KIND", " Kind ").lower()
    + changed("kind", " {} ".format, header=False),
    "thousands": changed("size", "{:,.2f}".format),
    "euros": changed("size", lambda v: f"{v:,.2f} €".translate({44: ".", 46: ","}), sep=";"),
    "accounts": changed("size", lambda v: f"${v}" if v > 0 else f"(${-v})"),
    "units": changed("size", "{} m²".format),
    "percent": changed("rooms", lambda v: f"{100 * v}%"),
    "TRUE": changed("lift", lambda v: str(v).upper()),
    "combining accents": CLEAN.replace("ö", "o\u0308"),
    "day first": changed("built", day("%d/%m/%Y")),
    "month first": changed("built", day("%m/%d/%y")),
    "time of day": changed("built", day("%m/%d/%Y 12:00 AM")),
    "two forms of date": changed("built", day("%d.%m.%Y")).replace("10.01.2020", "10 Jan 2020"),
    "month by name": changed("built", day("%b %d, %Y")),
    "columns in another order": FRAME.iloc[:, ::-1].to_csv(index=False),
    "no-break spaces": CLEAN.replace("New York", "New\u00a0York"),
    "one curly apostrophe": CLEAN.replace("St John's", "St John’s", 1),
    "spaces between thousands": changed("size", lambda v: f"{v:,.2f}".replace(",", "\u202f")),
    "Swiss thousands": changed("size", lambda v: f"{v:,.2f}".replace(",", "'")),
    "full-width digits": changed("rooms", lambda v: chr(ord("０") + v)),
    "total in Dutch": CLEAN + f"{FRAME['size'].sum():.0f},{FRAME.rooms.sum()},Totaal,,,flat\n",
    "pandas' index": FRAME.to_csv(),
    "a title in two cells": "Predicts:,kind\n" + CLEAN,
    "a category in capitals": CLEAN.replace("Köln", "KÖLN", 1),
    "a category with a full stop": CLEAN.replace("Köln", "Köln.", 1),
}


@pytest.mark.parametrize("way", SAVED)
def test_any_way_of_saving_gives_the_clean_result(tmp_path, way):
    clean, saved = (load(tmp_path, content) for content in (CLEAN, SAVED[way]))
    torch.testing.assert_close(everything(saved), everything(clean))
    assert saved.spec.classes == ["flat", "house"]


def test_other_formats_give_it_too(tmp_path):
    FRAME.astype({"built": "datetime64[s]", "town": "category"}).to_parquet(tmp_path / "a.parquet")
    np.savez(tmp_path / "a.npz", **{name: np.array(FRAME[name].tolist()) for name in FRAME})
    others = [load(tmp_path, None, name=name) for name in ("a.parquet", "a.npz")] + [
        load(tmp_path, gzip.compress(CLEAN.encode()), name="a.csv.gz"),
        load(tmp_path, CLEAN.encode("utf-16"), encoding="utf-16"),
        load(tmp_path, "".join(ROWS), "-1", header=False),
    ]
    for other in others:
        torch.testing.assert_close(everything(other), everything(load(tmp_path, CLEAN)))


def test_parquet_may_hold_durations_and_bytes(tmp_path):
    frame = FRAME.assign(wait=pd.to_timedelta(FRAME.rooms, "min"), blob=[b"\xff", b"a"] * 30)
    frame.to_parquet(tmp_path / "a.parquet")
    splits = load(tmp_path, None, name="a.parquet", holdout=Holdout(0, 0))
    columns = {column["name"]: column for column in splits.spec.columns}
    assert columns["wait"]["mean"] == pytest.approx(60 * FRAME.rooms.mean())
    assert len(columns["blob"]["categories"]) == 2


def test_nullable_whole_numbers_may_be_missing(tmp_path):
    frame = with_cell("rooms", 7, None).astype({"rooms": "Int64"})
    frame.to_parquet(tmp_path / "a.parquet")
    stored = load(tmp_path, None, name="a.parquet")
    torch.testing.assert_close(everything(stored), everything(load(tmp_path, frame)))


def test_a_last_row_that_adds_up_by_chance_is_kept(tmp_path):
    frame = FRAME.assign(rooms=[1, 1, *[0] * 57, 2])
    assert load(tmp_path, frame, holdout=Holdout(0, 0)).train.size == 60


def test_a_header_may_be_longer_than_the_head_of_the_file(tmp_path, monkeypatch):
    clean = everything(load(tmp_path, CLEAN))
    monkeypatch.setattr("noisebatch.formats.tables.delimited.HEAD_CHARACTERS", 10)
    saved = load(tmp_path, FRAME.to_csv(index=False, sep=";", decimal=","))
    torch.testing.assert_close(everything(saved), clean)


def test_an_array_has_its_target_in_a_column_or_in_another_file(tmp_path):
    rows = RANDOM.normal(size=(30, 3))
    for name, array in (("all", rows), ("x", rows[:, :2]), ("y", rows[:, 2])):
        np.save(tmp_path / name, array)
    apart = load(tmp_path, None, str(tmp_path / "y.npy"), "x.npy")
    torch.testing.assert_close(everything(apart), everything(load(tmp_path, None, "2", "all.npy")))


REFUSED = {
    "cannot decode .*data.encoding": CLEAN.encode("cp1252"),
    "is empty": "\n",
    "has no rows": HEADER,
    "no column kind; did you mean kinds": CLEAN.replace("kind", "kinds"),
    "no column kind.*data.header=false": "".join(ROWS),
    "two columns called size": CLEAN.replace("rooms", "size"),
    "line 4: it has 7 cells": "".join([HEADER, *ROWS[:2], "1," + ROWS[2], *ROWS[3:]]),
    "line 62: it has 2 cells": CLEAN + "12.5,3",
    "line 62: a quote is amiss": CLEAN + '1,2,"Bonn',
    "line 9: '12O' in the column size is not a number": with_cell("size", 7, "12O"),
    "line 9: 'inf' in the column size is not finite": with_cell("size", 7, np.inf),
    "line 9: '2020-02-31' in the column built is not a date": with_cell("built", 7, "2020-02-31"),
    "line 2: '[1-5].250' .*data.decimal": FRAME.assign(size=FRAME.rooms + 0.25).to_csv(
        index=False, sep=";", float_format="%.3f"
    ),
    "line 2: '05/01/2020' .*data.day_first": changed("built", day("05/%m/%Y")),
    "line 2: '15/01/55' .* either century": FRAME.assign(built=["15/01/55", "15/01/85"] * 30),
    "line 2: '20-01-05' .* its year first": changed("built", day("%y-%m-%d")),
    "line 9: '-3.4e.38' in the column size is too large": with_cell("size", 7, -3.4e38),
    "both Flat and flat": with_cell("kind", 7, "Flat"),
    "every row has kind a": FRAME.assign(kind="a"),
    "line 9: 'x' in the column kind is not a number": with_cell("rooms", 7, "x").rename(
        columns={"rooms": "kind", "kind": "other"}
    ),
    "neither classes nor numbers": FRAME.assign(kind=FRAME["size"].map("no. {}".format)),
    "have the unit kg": FRAME.assign(kind=FRAME["size"].map("{} kg".format)),
    "line 2: '5 ft2' in the column size is not a number of m2": FRAME.assign(
        size=["5 ft2", *FRAME["size"][1:].map("{} m2".format)]
    ),
    "line 9: '1 5' in the column size is not a number.*data.categorical": with_cell(
        "size", 7, "1 5"
    ),
    "line 9: .5'11. in the column size is not a number": with_cell("size", 7, "5'11"),
    "line 3: '€9' .* its currency": FRAME.assign(size=["$1", "€9", *["$2", "3"] * 29]),
    "line 3: '12' .* its % sign": FRAME.assign(size=["0", "12", *["10%", "15%"] * 29]),
    "divided by commas": FRAME.to_csv(index=False, sep=" ", columns=["size", "kind"]),
    "from 0 to 11, .*data.task": FRAME.assign(kind=np.arange(60) % 12),
    "no column to predict kind from": FRAME[["kind"]],
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_unclear_is_refused_with_its_cause(tmp_path, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, REFUSED[message])


@pytest.mark.parametrize("name", ["a.csv.gz", "a.parquet", "a.npz", "a.npy", "a.xlsx"])
def test_a_damaged_or_foreign_file_is_named(tmp_path, name):
    with pytest.raises(InputError, match=re.escape(name)):
        load(tmp_path, gzip.compress(CLEAN.encode())[:99], name=name)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "homes.csv").open("wb") as file:
        file.truncate(3 << 30)
    with pytest.raises(InputError, match="limit of 2 GiB"):
        load(tmp_path, None)


def test_the_encoding_is_worked_out_by_hand(tmp_path):
    content = "x,c,y\n1,a,0.5\n3,a,1.5\nNA,,2.5\n1,,3.5\n3,rare,4.5\n9,a,?\n"
    (tmp_path / "test.csv").write_text("y,c,x\n1,new,5\n")
    splits = load(tmp_path, content, "y", holdout=Holdout(0, 0), test_path=tmp_path / "test.csv")
    (inputs, targets), (held_out, _) = everything(splits)
    # x, whether it is missing, c is missing, c is a
    assert inputs.tolist() == [
        [-1, 0, 0, 1],
        [1, 0, 0, 1],
        [0, 1, 1, 0],
        [-1, 0, 1, 0],
        [1, 0, 0, 0],
    ]
    assert (held_out.tolist(), targets.tolist()) == ([[3, 0, 0, 0]], [0.5, 1.5, 2.5, 3.5, 4.5])


def test_held_out_rows_leave_no_trace_in_the_encoding(tmp_path):
    clean, frame = load(tmp_path, FRAME), FRAME.copy()
    frame.loc[[*clean.val.members.tolist(), *clean.test.members.tolist()], ["size", "town"]] = (
        1e9,
        "X",
    )
    assert asdict(load(tmp_path, frame).spec) == asdict(clean.spec)


def test_identifiers_are_left_out_with_a_warning(tmp_path, caplog):
    codes = RANDOM.permutation(9999)[:60]
    frame = FRAME.assign(n=range(1, 61), userId=codes, who=[f"u{c}" for c in codes], price=codes)
    found = kinds(load(tmp_path, frame))
    assert [found[name] for name in ("n", "userId", "who", "price")] == [
        *["identifier"] * 3,
        "number",
    ]
    assert "identifier" in caplog.text and "n, userId, who" in caplog.text
    found = kinds(load(tmp_path, frame, numeric=["n"], categorical=["rooms"], ignore=["size"]))
    assert (found["n"], found["rooms"], found["size"]) == ("number", "category", "ignored")


@pytest.mark.parametrize(
    "change", [{"ignore": ["rooms"]}, {"categorical": ["rooms"]}, {"target": "rooms"}]
)
def test_an_earlier_runs_inputs_cannot_change(tmp_path, change):
    columns = load(tmp_path, CLEAN).spec.columns
    with pytest.raises(InputError, match=r"rooms was an input .* must stay a number"):
        load(tmp_path, CLEAN, columns=columns, **change)


def test_a_column_that_an_earlier_run_lacked_is_named(tmp_path, caplog):
    clean = load(tmp_path, CLEAN, numeric=["built"])
    later = load(tmp_path, FRAME.assign(floors=2), columns=clean.spec.columns, numeric=["built"])
    torch.testing.assert_close(everything(later), everything(clean))
    assert "had no such column: floors" in caplog.text


def test_two_spellings_are_one_category_unless_the_user_says_otherwise(tmp_path, caplog):
    frame = FRAME[["kind"]].assign(key=["a", "A", "b"] * 20)
    merged = load(tmp_path, frame, holdout=Holdout(0, 0))
    assert everything(merged)[0][0][:3].tolist() == [[1, 0], [1, 0], [0, 1]]
    assert "'a' and 'A' count as one category" in caplog.text
    apart = load(tmp_path, frame, holdout=Holdout(0, 0), categorical=["key"])
    assert everything(apart)[0][0][:3].tolist() == [[0, 1, 0], [1, 0, 0], [0, 0, 1]]


def test_a_class_that_is_called_as_its_column_is_no_header(tmp_path):
    frame = FRAME.rename(columns={"kind": "flat"})
    saved, clean = (load(tmp_path, frame.to_csv(index=index), "flat") for index in (True, False))
    torch.testing.assert_close(everything(saved), everything(clean))


@pytest.mark.parametrize("target", ["0", "-1"])
def test_a_row_that_holds_the_targets_place_is_no_header(tmp_path, target):
    with pytest.raises(InputError, match=r"data\.header=false"):
        load(tmp_path, "1,52,1\n0,31,-1\n" * 10, target)
    assert load(tmp_path, ",0,1\n" + "0,1,52\n1,0,31\n" * 10, "0").train.size == 16


def test_lines_above_the_header_are_named(tmp_path, caplog):
    load(tmp_path, "Homes\n,,\nIn 2020\n" + CLEAN)
    assert caplog.text.endswith("line 1, 3\n")


@pytest.mark.parametrize("form", ["csv", "text", "parquet"])
def test_a_number_can_stand_for_a_missing_value(tmp_path, form):
    frame, path = FRAME.assign(rooms=np.float32([1, 2, -999.9] * 20)), tmp_path / f"a.{form}"
    if form == "parquet":
        frame.to_parquet(path)
    else:
        frame.to_csv(path, float_format="%.2f €" if form == "text" else None)
    columns = table.load(Holdout(0, 0), str(path), "kind", missing=["-999.9"]).spec.columns
    assert [(c["mean"], c["gaps"]) for c in columns if c["name"] == "rooms"] == [(1.5, True)]


def test_dates_that_contradict_the_setting_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"line 4: '01/15/20' .*data.day_first=true"):
        load(tmp_path, SAVED["month first"], day_first=True)


def test_rounding_errors_are_no_variation(tmp_path):
    assert kinds(load(tmp_path, FRAME.assign(rooms=[0.3, 0.1 + 0.2] * 30)))["rooms"] == "constant"


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({"size": None}, "size are missing"),
        ({"size": 100 * FRAME["size"]}, "size are far outside"),
        ({"town": None}, "town, the model has learnt nothing of an empty cell"),
        ({"town": FRAME.town.str.upper(), "rooms": FRAME.rooms.astype(float)}, None),
    ],
)
def test_what_training_did_not_have_is_named(tmp_path, caplog, change, warning):
    FRAME.assign(**change).to_csv(path := tmp_path / "test.csv", index=False)
    load(tmp_path, FRAME, test_path=path, categorical=["rooms"])
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.parametrize(
    ("values", "classes"),
    [
        (["None", "some"], ["None", "some"]),
        (["007", "7"], ["007", "7"]),
        ([10**17 + 1, 10**17 + 2], [str(10**17 + 1), str(10**17 + 2)]),
        (["-1", "+1.0"], ["-1", "1"]),
        (list(range(20, 80, 5)), None),
    ],
)
def test_the_task_follows_from_the_target(tmp_path, values, classes):
    frame = FRAME.assign(kind=values * (60 // len(values)))
    assert load(tmp_path, frame).spec.classes == classes
