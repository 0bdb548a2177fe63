"""An svmlight file gives the clean file's rows however it was saved, or a clear refusal."""

import bz2
import gzip
import lzma

import pytest

from noisebatch.errors import InputError
from noisebatch.formats.svmlight import read_svmlight

CLEAN = "1 1:0.5 3:-2\n-1 2:1.25\n1 1:4 2:8\n"
SAVED = {
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(" ", "\t"),
    "spaces": "  " + CLEAN.replace(" ", "   ").replace("\n", " \n"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n \n").rstrip(),
    "comments": "# made by hand\n" + CLEAN.replace("\n", " # größe\n"),
    "signed labels": CLEAN.replace("1 1:", "+1.0 1:"),
    "exponents": CLEAN.replace("0.5", "5E-01"),
    "query numbers": CLEAN.replace("1 1:", "1 qid:7 1:"),
    "explicit zeros": CLEAN.replace("2:1.25", "1:0 2:1.25 3:0"),
    "counted from 0": CLEAN.replace("1:", "0:").replace("2:", "1:").replace("3:", "2:"),
}
REFUSED = {
    "line 1: .*0,5": CLEAN.replace(".", ","),
    "line 3: .*sorted": CLEAN.replace("1:4 2:8", "2:8 1:4"),
    "line 3: .*unique": CLEAN.replace("1:4", "2:4"),
    "line 4: ": CLEAN + "1 3:",
    "line 2: .*one label": CLEAN.replace("-1 ", ""),
    "line 1: .*one label": CLEAN.replace(" ", ","),
    "line 1: .*index:value": "label features\n" + CLEAN,
    "line 2: .*finite": CLEAN.replace("1.25", "nan"),
    "save it as UTF-8": CLEAN.encode("utf-16"),
    "no example": "",
}


def read(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    data = read_svmlight([path])
    return data.rows[0].toarray().tolist(), [data.classes[at] for at in data.targets[0]]


RIGHT = ([[0.5, 0, -2], [0, 1.25, 0], [4, 8, 0]], ["1", "-1", "1"])


@pytest.mark.parametrize("way", SAVED)
def test_any_way_of_saving_gives_the_clean_result(tmp_path, way):
    assert read(tmp_path / "rows", SAVED[way]) == RIGHT


@pytest.mark.parametrize(("suffix", "packer"), [("gz", gzip), ("BZ2", bz2), ("xz", lzma)])
def test_a_compressed_file_is_read_unless_it_is_cut_off(tmp_path, suffix, packer):
    path, packed = tmp_path / f"rows.{suffix}", packer.compress(CLEAN.encode())
    assert read(path, packed) == RIGHT
    with pytest.raises(InputError, match=f"cannot read .*rows.{suffix}"):
        read(path, packed[:-12])


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_wrong_is_refused_with_its_cause(tmp_path, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / "rows", REFUSED[message])
