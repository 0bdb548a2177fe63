import pytest
import torch

import noisebatch
from noisebatch.data.sources import text
from noisebatch.data.splits import Holdout

VERSE = "le café, the tea\n" * 60
COMMAND = "data=text data.path=verse.txt model=transformer model.width=16 model.depth=1"


def load(path, encoding="utf-8-sig"):
    return text.load(Holdout(), str(path), 8, encoding)


def test_windows_are_the_text_with_targets_one_ahead(tmp_path):
    (path := tmp_path / "verse.txt").write_text(VERSE, "utf-8")
    splits, windows = load(path), {}
    for split in (splits.train, splits.val, splits.test):
        batch = next(split.batches(1000))
        assert torch.equal(batch.inputs[:, 1:], batch.targets[:, :-1])
        whole = torch.cat([batch.inputs, batch.targets[:, -1:]], 1).tolist()
        windows |= dict(zip(split.members.tolist(), whole, strict=True))
    letters = [splits.spec.classes[i] for _, ids in sorted(windows.items()) for i in ids]
    assert "".join(letters) == VERSE[: len(VERSE) // 9 * 9]


def test_files_saved_on_windows_read_the_same(tmp_path, train):
    (tmp_path / "clean.txt").write_text(VERSE, "utf-8")
    clean, path = load(tmp_path / "clean.txt"), tmp_path / "verse.txt"
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_text(VERSE, encoding, newline="\r\n")
        assert load(path, encoding).train.fingerprint() == clean.train.fingerprint()
    assert "data.encoding" in train(COMMAND, fails=True).stderr


@pytest.mark.parametrize("context", [8, len(set(VERSE))])  # as many positions as classes
def test_a_transformer_learns_the_verse(tmp_path, train, context):
    (tmp_path / "verse.txt").write_text(VERSE, "utf-8")
    run = train(
        f"{COMMAND} data.context={context} optimizer=adamw optimizer.lr=0.02 budget.steps=50"
    )
    assert run.summary["test_accuracy"] > 0.85
    assert noisebatch.load_model(run.folder).predict(["le caf"])[0][-1] == "é"
