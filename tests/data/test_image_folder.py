import time
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import noisebatch
from noisebatch.data.images import cache as pixel_cache
from noisebatch.data.images.decoding import Decoder
from noisebatch.data.order import Order
from noisebatch.data.sources import image_folder
from noisebatch.data.splits import Holdout
from noisebatch.errors import InputError

COLOURS = {"café au lait": (200, 150, 100), "train": (10, 20, 220)}


def fill(root, count=20, colours=COLOURS):
    for name, colour in colours.items():
        (root / name).mkdir(parents=True)
        for index in range(count):
            shade = tuple(value + index for value in colour)
            suffix = ("png", "PNG", "JPG", "bmp")[index % 4]
            Image.new("RGB", (8 + index, 30 - index), shade).save(
                root / name / f"{index} é.{suffix}"
            )
    return root


def load(root, memory_gb=1):
    return image_folder.load(Holdout(), str(root), 8, memory_gb, workers=0)


def test_clutter_is_ignored_and_a_class_may_be_called_train(tmp_path):
    root = fill(tmp_path)
    for clutter in (".DS_Store", "train/._0.png", "train/Thumbs.db", ".git/a.png", "notes/a.txt"):
        (root / clutter).parent.mkdir(exist_ok=True)
        (root / clutter).write_text("not an image")
    splits = load(root)
    assert splits.spec.classes == list(COLOURS)
    assert (splits.train.size, splits.val.size, splits.test.size) == (32, 4, 4)


def test_given_splits_keep_the_training_folder_s_labels(tmp_path):
    fill(tmp_path / "Train", colours={"cafe\u0301": (0, 0, 0), "tea": (99, 0, 0), "a": (9, 9, 9)})
    fill(tmp_path / "test", 3, {"tea": (99, 0, 0)})
    fill(tmp_path / "valid", 2, {"caf\u00e9": (0, 0, 0)})
    splits = load(tmp_path)
    assert splits.train.size == 60
    assert next(splits.test.batches(9)).targets.tolist() == [2, 2, 2]
    assert next(splits.val.batches(9)).targets.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: Image.new("L", (5, 9), 80), (80, 80, 80)),
        (lambda: Image.new("1", (4, 4), 1), (255, 255, 255)),
        (lambda: Image.new("RGB", (9, 5), (255, 0, 0)).convert("P"), (255, 0, 0)),
        (lambda: Image.new("RGBA", (4, 4), (10, 20, 30, 255)), (10, 20, 30)),
        (lambda: Image.new("RGBA", (4, 4), (0, 0, 0, 0)), (255, 255, 255)),
        (lambda: Image.new("LA", (4, 4), (0, 0)), (255, 255, 255)),
        (lambda: Image.fromarray(np.full((4, 4), 80 * 257, np.uint16)), (80, 80, 80)),
    ],
)
def test_every_mode_decodes_to_what_it_shows(tmp_path, make, expected):
    make().save(tmp_path / "image.png")
    assert (Decoder(4)(tmp_path / "image.png") == expected).all()


def test_a_rotated_photograph_is_set_upright(tmp_path):
    upright = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(4, 4, 3))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90).save(tmp_path / "image.png", exif=exif)
    assert (Decoder(4)(tmp_path / "image.png") == np.asarray(upright)).all()


@pytest.mark.parametrize("memory_gb", [0, 1])
def test_a_corrupt_image_is_named_before_training(tmp_path, train, memory_gb):
    broken = fill(tmp_path / "images") / "train" / "2 é.JPG"
    broken.write_bytes(broken.read_bytes()[:-20])
    broken.with_name("empty.png").touch()
    run = train(f"data=image_folder data.path=images data.memory_gb={memory_gb}", fails=True)
    assert run.stderr.startswith(f"error: cannot read the image {broken}")
    assert "empty.png" in run.stderr
    assert run.stderr.count("\n") == 1
    assert not run.folder.exists()


def test_streamed_images_train_exactly_as_those_in_memory(tmp_path, train):
    root = fill(tmp_path / "images")
    command = "data=image_folder data.path=images data.image_size=8 data.crop=1 data.flip=true"
    command += " budget.steps=15 controller.batch_size=8 controller.min_batch=4 optimizer.lr=0.02"
    held = train(command)
    held.assert_same_run_as(train(command, "data.memory_gb=0"))

    model = noisebatch.load_model(held.folder)
    files = [root / name / "3 é.bmp" for name in COLOURS]
    assert model.predict(files) == model.classes == list(COLOURS)
    pixels = torch.from_numpy(np.stack([Decoder(8)(file) for file in files])).permute(0, 3, 1, 2)
    torch.testing.assert_close(model(pixels), model(files))
    torch.testing.assert_close(model(pixels / 255), model(files))
    assert model.predict(np.array(files, str)) == model.classes
    for wrong, message in (([], "no example"), (list(pixels), "expected a list of files")):
        with pytest.raises(InputError, match=message):
            model(wrong)


@pytest.mark.parametrize("memory_gb", [0, 1])
def test_an_edit_that_keeps_a_file_s_length_counts_as_changed_data(tmp_path, memory_gb):
    edited = fill(tmp_path) / "train" / "3 é.bmp"
    before, length = load(tmp_path, memory_gb).train.fingerprint(), edited.stat().st_size
    edited.write_bytes(edited.read_bytes())
    assert load(tmp_path, memory_gb).train.fingerprint() == before
    ImageOps.invert(Image.open(edited)).save(edited)
    assert edited.stat().st_size == length
    assert load(tmp_path, memory_gb).train.fingerprint() != before


def test_streaming_large_images_holds_only_a_few_at_a_time(tmp_path):
    root, size = fill(tmp_path), 1024
    tracemalloc.start()
    splits = image_folder.load(Holdout(), str(root), size, 0, workers=0)
    batch, _ = splits.train.reader(Order(splits.train.size, 0), 0).take(1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert batch.inputs.shape == (1, size, size, 3)
    assert peak < 12 * 3 * size**2


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_values_of_no_known_range_are_refused(tmp_path, dtype):
    Image.fromarray(np.ones((4, 4), dtype)).save(tmp_path / "scan.tif")
    with pytest.raises(InputError, match=r"scan\.tif.*no known range"):
        Decoder(4)(tmp_path / "scan.tif")


@pytest.fixture
def load_cached(tmp_path, monkeypatch):
    """Loads as a new process would. Gives the pixels, and how many files were opened."""
    monkeypatch.setattr(image_folder, "FEW_FILES", 0)

    def run(root, size=8, cache=tmp_path / "cache"):
        image_folder._read.cache_clear()
        time.sleep(0.02)  # files' times are coarse
        with mock.patch.object(Image, "open", wraps=Image.open) as opened:
            splits = image_folder.load(Holdout(), str(root), size, 1, 0, str(cache))
        return splits.train.inputs, opened.call_count - 1  # one is opened to see its depth

    return run


def test_a_folder_is_decoded_again_only_when_it_changes(tmp_path, load_cached):
    root = fill(tmp_path / "images")
    (first, opened), (second, reopened) = load_cached(root), load_cached(root)
    assert (opened, reopened) == (40, 0)
    assert torch.equal(first, second)
    assert (tmp_path / "cache/images").stat().st_mode & 0o077 == 0, "the images are private"
    assert load_cached(root, size=4)[0].shape == (40, 4, 4, 3)
    Image.new("RGB", (8, 30), (1, 2, 3)).save(root / "café au lait" / "0 é.png")
    assert load_cached(root)[0][0, 0, 0].tolist() == [1, 2, 3]
    assert len(list(tmp_path.glob("cache/images/*.npz"))) == 2, "one for each size"


@pytest.mark.parametrize("lost", [slice(0, None), slice(500, None), slice(3000, 4000)])
@pytest.mark.parametrize("zeroed", [False, True])
def test_a_damaged_cache_is_replaced(tmp_path, load_cached, lost, zeroed):
    root = fill(tmp_path / "images")
    pixels, _ = load_cached(root)
    [entry] = (tmp_path / "cache/images").glob("*.npz")
    content = bytearray(entry.read_bytes())
    content[lost] = bytes(len(content[lost]) * zeroed)
    entry.write_bytes(content)
    assert torch.equal(load_cached(root)[0], pixels)
    assert load_cached(root)[1] == 0


def test_a_cache_that_cannot_be_written_does_not_stop_the_run(tmp_path, load_cached, caplog):
    root = fill(tmp_path / "images")
    (tmp_path / "file").touch()
    assert torch.equal(load_cached(root, cache=tmp_path / "file")[0], load(root).train.inputs)
    assert "were not kept" in caplog.text


def test_the_cache_drops_what_was_used_longest_ago(tmp_path, load_cached, monkeypatch):
    monkeypatch.setattr(pixel_cache, "MAX_BYTES", 2.7 * 40 * 8 * 8 * 3)
    a, b, c = (fill(tmp_path / name) for name in "abc")
    assert [load_cached(root)[1] for root in (a, b, a, c, a, b)] == [40, 40, 0, 40, 0, 40]
