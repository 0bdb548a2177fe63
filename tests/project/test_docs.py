"""The commands and the Python of the README and the docs run, and their links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.lightning_job import Classifier, loader

from noisebatch import report

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture
def users_files(tmp_path, train):
    generator = np.random.default_rng(0)
    for name in ("cat", "dog"):
        (folder := tmp_path / "photos" / name).mkdir(parents=True)
        for index in range(20):
            pixels = generator.integers(256, size=(9, 12, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / f"{index}.png")
    (tmp_path / "notes.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 40)
    (tmp_path / "rows.svm").write_text("".join(f"{i % 2} 1:{i % 7} 3:{i % 4}\n" for i in range(99)))
    for name in ("homes.csv", "new_homes.csv"):
        (tmp_path / name).write_text(
            "rooms,price\n" + "".join(f"{i % 7},{i}.5\n" for i in range(40))
        )
    train("data=image_folder data.path=photos budget.steps=2", folder=tmp_path / "outputs/photos")


def run_command(train, module, words):
    if module == "report":
        assert report.main(words) == 0
    elif module == "train" and "hydra/launcher" not in str(words):
        places = [word for word in words if re.match(r"hydra\.\w+\.dir=", word)]
        kept = [word for word in words if word not in places and not word.startswith("budget.")]
        short = [] if kept and kept[0].startswith("resume=") else ["budget.steps=2"]
        if "model=timm" in kept:  # a small one, with nothing to download
            short += ["model.arch=test_resnet", "model.pretrained=false"]
        train(" ".join(kept), *short, folder=places and places[0].partition("=")[2])
    else:
        short = ["budget.steps=2"] * (module == "train")
        subprocess.run([sys.executable, "-m", f"noisebatch.{module}", *words, *short], check=True)


@pytest.mark.parametrize("page", [p for p in PAGES if "```" in p.read_text()], ids=lambda p: p.name)
def test_the_examples_run(page, users_files, train):
    names = {"module": Classifier(), "loader": loader(32)}
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            exec(code, names)
            continue
        for line in code.replace("\\\n", " ").splitlines():
            if found := re.match(r"(?:\.venv/bin/)?python -m noisebatch\.(\w+)(.*)", line):
                run_command(train, found[1], shlex.split(found[2], comments=True))
            elif found := re.match(r"make (\w+)", line):
                assert re.search(rf"^{found[1]}:", (ROOT / "Makefile").read_text(), re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = Path(os.path.normpath(page.parent / path)) if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
