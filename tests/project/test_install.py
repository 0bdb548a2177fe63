"""The built wheel carries its configs and its page template, and runs far from the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder


def test_the_wheel_trains_and_reports_in_another_folder(tmp_path):
    wheel = next(
        WheelBuilder(str(Path(__file__).parents[2])).build(
            directory=str(tmp_path), versions=["standard"]
        )
    )
    site, work = tmp_path / "site", tmp_path / "work"
    zipfile.ZipFile(wheel).extractall(site)
    work.mkdir()

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site)}
        command = [sys.executable, *arguments]
        return subprocess.run(
            command, cwd=work, env=environment, capture_output=True, text=True, check=True
        )

    conf = python("-c", "from noisebatch.config.build import CONF; print(CONF)").stdout
    assert Path(conf.strip()) == site / "noisebatch" / "conf"
    run = python(
        "-m", "noisebatch.train", "controller.C=100", "budget.steps=3", "progress_bar=false"
    )
    assert "\nFinished 3 steps" in run.stdout
    assert run.stderr == ""
    python("-m", "noisebatch.report", "outputs")
    assert "<table" in (work / "outputs/report/report.html").read_text()


def test_help_and_config_errors_come_before_torch_is_imported(tmp_path):
    for argument, status in (("--help", 0), ("controller.C=-1", 2)):
        command = [sys.executable, "-X", "importtime", "-m", "noisebatch.train", argument]
        process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert process.returncode == status
        assert " torch\n" not in process.stderr
