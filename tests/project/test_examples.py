import copy
import re
import runpy
from pathlib import Path

import pytest
from support import oracle
from support.lightning_job import fit
from torch.utils.data import DataLoader, default_collate

from noisebatch import NoiseMonitor

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_an_example_runs(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")
    assert 1 < float(re.findall(r"noise scale (\S+)", capsys.readouterr().out)[-1]) < 1e5


def test_gpt2_matches_a_plain_loop():
    example = runpy.run_path(str(EXAMPLES / "gpt2.py"))
    module = example["LanguageModel"](dropout=0)
    rows = [example["counting"]() for _ in range(16)]
    plain = copy.deepcopy(module.model).double()
    pieces = [default_collate(rows[start : start + 4]) for start in range(0, 16, 4)]
    expected = oracle.of_shares(
        [oracle.flat_gradient(plain, plain(**piece).loss) for piece in pieces],
        [int((piece["labels"][:, 1:] >= 0).sum()) for piece in pieces],
        sizes=[4] * 4,
        population=16,
    )
    fit(module, DataLoader(rows, 16), monitor := NoiseMonitor(4))
    oracle.assert_matches(monitor.reading, expected)
    assert not monitor.meter.unread
