"""Splits, passes, augmentation and the downloaded sets."""

import functools
import gzip
import hashlib
import http.server
import pickle
import struct
import sys
import tarfile
import threading

import numpy as np
import own
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import TensorDataset
from torchvision.datasets import CIFAR10, FashionMNIST

from noisebatch.data.images.pixels import Augmentation, image_spec, normalize
from noisebatch.data.module import ResizableData
from noisebatch.data.sources import custom, downloads
from noisebatch.data.splits import Holdout
from noisebatch.errors import InputError

SOURCES = {
    "memory": lambda: TensorDataset(torch.arange(200.0)[:, None], torch.arange(200) % 2),
    "indexed": lambda: own.Numbers(200),
    "stream": lambda: own.NumberStream(200),
    "shuffled stream": lambda: own.NumberStream(200, "global"),
}


def numbers(batches):
    return [int(value) for batch in batches for value in batch.inputs]


def draws(data, sizes):
    batches = []
    for size in sizes:
        data.resize(size)
        batches.append(data.draw().batch)
    return batches


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("source", SOURCES)
def test_each_epoch_shows_every_training_example_once(source, workers):
    splits = custom.load(Holdout(), SOURCES[source](), stream_holdout=20, workers=workers)
    sizes = [7, 100, 1, 64, 33, 150, 2, 123]
    batches = draws(ResizableData(splits, seed=0), sizes)
    assert [batch.size for batch in batches] == sizes
    val, test = numbers(splits.val.batches(8)), numbers(splits.test.batches(8))
    seen = numbers(batches)
    for start in (0, 160, 320):
        assert sorted(seen[start : start + 160] + val + test) == list(range(200))
    if splits.train.size:
        assert seen[:160] != seen[160:320]

    resumed = ResizableData(splits, seed=0)
    resumed.load_state_dict(resumed.state_dict() | {"position": sum(sizes[:4])})
    assert numbers(draws(resumed, sizes[4:])) == numbers(batches[4:])


def test_random_transforms_do_not_depend_on_workers_or_touch_the_global_stream():
    before = torch.get_rng_state()
    alone, helped = (
        draws(ResizableData(custom.load(Holdout(), own.Plane(jitter=1), workers=n), 0), [90])[0]
        for n in (0, 2)
    )
    assert torch.equal(alone.inputs, helped.inputs)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere workers are spawned")
def test_workers_take_a_dataset_that_cannot_be_pickled():
    dataset = own.Plane()
    dataset.transform = lambda example: example
    assert draws(ResizableData(custom.load(Holdout(), dataset, workers=1), 0), [9])[0].size == 9


def test_a_stream_that_cannot_be_held_out_from_is_refused():
    with pytest.raises(InputError, match=r"data\.val and data\.test"):
        custom.load(Holdout(), own.NumberStream(200, "own"), stream_holdout=20)


@given(st.lists(st.integers(0, 4), min_size=20, max_size=200))
def test_holdout_is_a_partition_that_trains_on_every_class(labels):
    labels = np.array(labels)
    train, val, test = Holdout(0.2, 0.1).deal(labels, False, False)
    assert sorted([*train, *val, *test]) == list(range(len(labels)))
    assert (len(val), len(test)) == (round(0.2 * len(labels)), round(0.1 * len(labels)))
    assert set(labels[train]) == set(labels)


def test_augmentation_gives_every_shift_and_mirror_image():
    image = torch.randint(1, 255, (4, 5, 3), dtype=torch.uint8)
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)))
    windows = [padded[top : top + 4, left : left + 5] for top in range(3) for left in range(3)]
    expected = {view.tobytes() for window in windows for view in (window, window[:, ::-1])}
    augmented = Augmentation(crop=1, flip=True)(
        image.expand(400, -1, -1, -1), (0,), 400, slice(None)
    )
    assert {each.numpy().tobytes() for each in augmented} == expected


def test_normalised_images_have_zero_mean_and_unit_variance():
    pixels = (torch.rand(20, 4, 6, 3) * torch.tensor([50, 150, 250])).byte()
    spec = image_spec(pixels.numpy().__getitem__, np.arange(20), ["a", "b"])
    images = normalize(pixels, spec, torch.float32)
    plain = pixels.permute(0, 3, 1, 2).float()
    std, mean = torch.std_mean(plain, (0, 2, 3), correction=0, keepdim=True)
    torch.testing.assert_close(images, (plain - mean) / std)


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A local server with tiny stand-ins for both data sets. An image's pixels equal its label."""
    root = tmp_path / "mirror"
    (folder := root / CIFAR10.base_folder).mkdir(parents=True)
    labels = np.arange(40, dtype=np.uint8) % 10
    for name in ("train", "test"):
        content = {"data": np.repeat(labels[:, None], 3072, 1), "labels": labels.tolist()}
        (folder / name).write_bytes(pickle.dumps(content))
        monkeypatch.setattr(CIFAR10, f"{name}_list", [[name, md5(folder / name)]])
    (folder / "meta").write_bytes(pickle.dumps({"names": list("abcdefghij")}))
    monkeypatch.setattr(CIFAR10, "meta", {"filename": "meta", "key": "names", "md5": None})
    with tarfile.open(root / CIFAR10.filename, "w:gz") as archive:
        archive.add(folder, folder.name)
    monkeypatch.setattr(CIFAR10, "tgz_md5", md5(root / CIFAR10.filename))
    for name, _ in FashionMNIST.resources:
        images = struct.pack(">4i", 2051, 40, 28, 28) + np.repeat(labels, 784).tobytes()
        content = images if "images" in name else struct.pack(">2i", 2049, 40) + labels.tobytes()
        (root / name).write_bytes(gzip.compress(content))
    resources = [(name, md5(root / name)) for name, _ in FashionMNIST.resources]
    monkeypatch.setattr(FashionMNIST, "resources", resources)
    monkeypatch.setattr(http.server.SimpleHTTPRequestHandler, "log_message", lambda *_: None)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=root)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(CIFAR10, "url", address + CIFAR10.filename)
        monkeypatch.setattr(FashionMNIST, "mirrors", [address])
        yield root
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "shape", "inner"),
    [
        ("cifar10", [3, 32, 32], CIFAR10.base_folder),
        ("fashion_mnist", [1, 28, 28], "FashionMNIST/raw"),
    ],
)
def test_downloads_and_copies_on_disk_agree(mirror, tmp_path, train, name, shape, inner):
    cache, load = tmp_path / "cache", getattr(downloads, name)
    run = train(f"data={name} data.cache={cache} budget.steps=2")
    assert run.column("batch_size") == [36, 36]
    for path in (None, cache, cache / inner, mirror):
        splits = load(Holdout(), path and str(path), str(cache))
        assert (splits.train.size, splits.val.size, splits.test.size) == (36, 4, 40)
        assert splits.spec.input_shape == shape
        batch = next(splits.test.batches(40))
        assert torch.equal(batch.inputs[:, 3, 5, 0].long(), batch.targets)


@pytest.mark.parametrize("name", ["cifar10", "fashion_mnist"])
def test_a_failed_download_is_one_line(mirror, tmp_path, train, name):
    for archive in mirror.glob("*.gz"):
        archive.unlink()
    run = train(f"data={name} data.cache={tmp_path / 'cache'}", fails=True)
    assert run.stderr.startswith("error: could not download")
    assert run.stderr.count("\n") == 1
    assert "holds no intact" in train(f"data={name} data.path={tmp_path}", fails=True).stderr


@pytest.mark.parametrize("name", ["cifar10", "fashion_mnist"])
@pytest.mark.parametrize("damage", [lambda b: b[:40], lambda b: b[:40] + b"\xff" * 20 + b[60:]])
def test_a_damaged_archive_is_one_line(mirror, train, name, damage):
    for archive in mirror.glob("*.gz"):
        archive.write_bytes(damage(archive.read_bytes()))
    (mirror / CIFAR10.base_folder).rename(mirror / "aside")
    assert "holds no intact" in train(f"data={name} data.path={mirror}", fails=True).stderr


def test_a_download_that_is_cut_off_is_one_line(mirror, tmp_path, train, monkeypatch):
    def cut_off(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nff\r\nabc")

    monkeypatch.setattr(http.server.SimpleHTTPRequestHandler, "do_GET", cut_off)
    run = train(f"data=fashion_mnist data.cache={tmp_path / 'cache'}", fails=True)
    assert "could not download" in run.stderr
