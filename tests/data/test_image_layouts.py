"""Which folders become splits and classes, and that nothing is left out in silence."""

import pytest
from PIL import Image

from noisebatch.data.sources import image_folder
from noisebatch.data.splits import Holdout
from noisebatch.errors import InputError


def make(root, folders, suffix="png"):
    for folder in folders:
        (root / folder).mkdir(parents=True, exist_ok=True)
        for index in range(5):
            Image.new("RGB", (4, 4), (index, 0, 0)).save(root / folder / f"{index}.{suffix}")


def pets(*tops):
    return [f"{top}/{name}" for top in tops for name in ("cat", "dog")]


def load(root, **options):
    return image_folder.load(Holdout(0, 0), str(root), 4, 1, 0, **options)


@pytest.mark.parametrize(
    ("tops", "held_out"),
    [
        ("training_set test_set", ["test"]),
        ("seg_train seg_test", ["test"]),
        ("TrainData Validation", ["val"]),
        ("train2017 val2017", ["val"]),
        ("train eval", ["val"]),
        ("train dev eval", ["val", "test"]),
        ("train", []),
    ],
)
def test_splits_are_known_by_their_usual_names(tmp_path, tops, held_out):
    make(tmp_path, pets(*tops.split()))
    splits = load(tmp_path)
    assert (splits.spec.classes, splits.counts) == (["cat", "dog"], [5, 5])
    assert list(splits.by_name) == ["train", *held_out]


@pytest.mark.parametrize(
    ("folders", "seen", "classes"),
    [
        (["train", "test"], "holds test, train, but no training folder", ["test", "train"]),
        (pets("bus", "train"), "holds bus, train, and train holds cat, dog", ["bus", "train"]),
        (["bus", *pets("train")], "and train holds cat, dog", ["bus", "train"]),
        (pets("a", "b"), "holds a, b, and a holds cat, dog", ["a", "b"]),
        (pets("train", "val", "valid"), "the same split", ["train", "val", "valid"]),
    ],
)
def test_an_unclear_layout_is_refused_with_what_was_seen(tmp_path, folders, seen, classes):
    make(tmp_path, folders)
    with pytest.raises(InputError, match=f"{seen}.*data.layout=classes"):
        load(tmp_path)
    assert load(tmp_path, layout="classes").spec.classes == classes


def test_classes_may_have_a_splits_word_in_their_names(tmp_path):
    make(tmp_path, names := ["bullet_train", "test_tube", "train"])
    assert load(tmp_path).spec.classes == names


@pytest.mark.parametrize("suffix", ["tga", "jp2", "pcx"])
def test_whatever_pillow_reads_is_an_image(tmp_path, suffix):
    make(tmp_path, ["cat"]), make(tmp_path, ["owl"], suffix)
    (tmp_path / "cat/0.png").rename(tmp_path / "cat/no suffix")
    assert load(tmp_path).counts == [5, 5]


def test_an_image_without_a_reader_and_a_broken_link_are_refused(tmp_path):
    make(tmp_path, ["cat", "dog"])
    (link := tmp_path / "owl").symlink_to(tmp_path / "unplugged")
    with pytest.raises(InputError, match=r"owl is a link to .*unplugged, which does not exist"):
        load(tmp_path)
    link.unlink(), link.symlink_to(tmp_path)
    with pytest.raises(InputError, match="owl is a link to a folder that holds it"):
        load(tmp_path)
    link.unlink(), link.mkdir(), (link / "a.heic").write_text("no reader")
    with pytest.raises(InputError, match=r"a\.heic"):
        load(tmp_path)


def test_all_that_is_left_out_is_named(tmp_path, caplog):
    make(tmp_path, [*pets("train", "spare"), "test", "train"])
    (tmp_path / "train/owl").mkdir()
    (tmp_path / "train/cat/scan.dcm").write_text("not for Pillow")
    assert load(tmp_path).counts == [5, 5]
    for name in ("train/owl", "scan.dcm", "spare is not named", "test: left", "train: left"):
        assert name in caplog.text


def test_what_is_to_be_ignored_is_not_looked_at(tmp_path, caplog):
    make(tmp_path, ["cat", "dog", "drafts"])
    (tmp_path / "owl").symlink_to(tmp_path / "unplugged")
    assert load(tmp_path, ignore=["owl", "drafts/", "cat/0.png"]).counts == [4, 5]
    assert not caplog.text
    with pytest.raises(InputError, match=r"data\.ignore: .* has no draft$"):
        load(tmp_path, ignore=["draft"])


def test_a_run_says_what_it_read(tmp_path, train):
    make(tmp_path / "photos", pets("train", "test"))
    lines = train("data=image_folder data.path=photos data.val_fraction=0.2 budget.steps=1").stdout
    assert lines.splitlines()[:3] == [
        "Task:        classification, since there is a folder for each class in train/, test/",
        "Classes:     cat (4), dog (4)",
        "Examples:    8 training, 2 validation, 10 test",
    ]
