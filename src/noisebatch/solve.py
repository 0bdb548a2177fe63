"""Fit a linear model to a svmlight file: `python -m noisebatch.solve data.path=FILE`."""

from contextlib import suppress
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from noisebatch.config import solve_schema
from noisebatch.config.command_line import CONF, job_errors_reported, run_command
from noisebatch.run_folder import RunFolder

solve_schema.register()


@hydra.main(config_path=str(CONF), config_name="solve", version_base="1.3")
def main(config: DictConfig) -> float:
    """Returns the objective."""
    job = HydraConfig.get()
    folder = RunFolder(Path(job.runtime.output_dir))
    try:
        with job_errors_reported(job):
            settings = solve_schema.checked_settings(config)
            with folder.claimed(new=True):
                # Numba and scikit-learn take a second to import, so they wait for sound settings.
                from noisebatch.linear.run import fit_file

                return fit_file(settings, folder, list(job.overrides.task))
    finally:
        with suppress(OSError):  # Hydra makes the folder first; leave no empty one behind
            folder.path.rmdir()


if __name__ == "__main__":
    run_command(main)
