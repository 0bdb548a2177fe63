"""Deep pixels, odd metadata and long images."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import noisebatch
from noisebatch.data.images.decoding import Decoder, levels_of
from noisebatch.errors import InputError

RAMP = np.linspace(0, 1, 64).reshape(8, 8)


def save_signed(values, path):
    """Pillow writes no signed TIFF of 8 or 16 bits, but lets the tag be set."""
    unsigned = values.view(values.dtype.str.replace("i", "u"))
    Image.fromarray(unsigned).save(path, tiffinfo={339: 2})


@pytest.mark.parametrize(
    "save",
    [
        lambda path: Image.fromarray((RAMP * 4095).astype("u2")).save(path),
        lambda path: Image.fromarray((RAMP * 189 + 30000).astype("u2")).save(path),
        lambda path: Image.fromarray((RAMP - 0.5).astype("f4")).save(path),
        lambda path: Image.fromarray(((1 - RAMP) * 999).astype("u2")).save(path, tiffinfo={262: 0}),
        lambda path: save_signed((RAMP * 3000 - 1000).astype("i2"), path),
        lambda path: save_signed((RAMP * 252 - 126).round().astype("i1"), path),
    ],
    ids=["12 bits", "narrow", "float", "white is zero", "signed", "signed bytes"],
)
def test_deep_images_span_black_to_white(tmp_path, save):
    save(path := tmp_path / "scan.tif")
    decode = Decoder(8, 1, levels=levels_of([path]))
    np.testing.assert_allclose(decode(path)[..., 0], RAMP * 255, atol=2.5)
    assert (decode(Image.open(path)) == decode(path)).all()


def test_dim_classes_share_one_range_which_the_model_keeps(tmp_path, train):
    generator = np.random.default_rng(0)
    for name, level in (("dark", 60), ("light", 190)):
        (tmp_path / "scans" / name).mkdir(parents=True)
        for index in range(20):
            pixels = generator.normal(level, 5, (8, 8)).astype("u2")
            Image.fromarray(pixels).save(tmp_path / f"scans/{name}/{index}.png")
    run = train("data=image_folder data.path=scans data.image_size=8 model=linear budget.steps=20")
    model = noisebatch.load_model(run.folder)
    assert model.predict(["scans/light/0.png", "scans/dark/0.png"]) == ["light", "dark"]


def test_transparency_in_16_bits_is_white(tmp_path):
    pixels = np.array([[1000, 80 * 257]] * 2, "u2")
    Image.fromarray(pixels).save(tmp_path / "a.png", transparency=1000)
    assert Decoder(2, 1)(tmp_path / "a.png")[0, :, 0].tolist() == [255, 80]


def test_what_would_turn_black_is_refused(tmp_path):
    Image.fromarray(np.full((2, 2), 900, "u2")).save(tmp_path / "grey.png")
    with pytest.raises(InputError, match=r"grey\.png.*only 900.*data\.levels"):
        Decoder(2)(tmp_path / "grey.png")

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)
    data = b"IDAT" + zlib.compress(b"\0" + struct.pack(">3H", 900, 900, 900))
    content = b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, data, b"IEND")))
    (tmp_path / "colour.png").write_bytes(content)
    with pytest.raises(InputError, match=r"colour\.png.*16-bit colour"):
        Decoder(2)(tmp_path / "colour.png")


@pytest.mark.parametrize("odd", [(282, 2, 3, b"72\0\0"), (305, 5, 1, struct.pack("<I", 38))])
def test_odd_metadata_does_not_spoil_a_photo(tmp_path, odd):
    entries = [(274, 3, 1, struct.pack("<HH", 6, 0)), odd]
    table = b"".join(struct.pack("<HHI", *entry[:3]) + entry[3] for entry in entries)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + table + struct.pack("<III", 0, 1, 2)
    Image.fromarray((RAMP * 255).astype("u1")).save(path := tmp_path / "a.jpg", exif=exif)
    assert (Decoder(8, 1)(path)[..., 0] == np.rot90(np.array(Image.open(path)), -1)).all()


@pytest.mark.parametrize(("fit", "kept"), [("squash", True), ("pad", True), ("crop", False)])
@pytest.mark.parametrize("height", [1, 20])
def test_the_end_of_a_long_image_is_kept_unless_it_is_cropped(fit, kept, height):
    pixels = np.zeros((height, 200), "u1")
    pixels[:, :40] = 255
    assert (Decoder(8, fit=fit)(Image.fromarray(pixels)).max() > 200) == kept
