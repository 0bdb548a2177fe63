"""Fit a linear model to a svmlight file: `python -m noisebatch.solve data.path=FILE`."""

import hydra
from omegaconf import DictConfig

from noisebatch.config.build import ANY_TARGET, CONF
from noisebatch.config.check import checked_settings
from noisebatch.config.command_line import hydra_job, run_command
from noisebatch.config.startup import preload
from noisebatch.config.store import register

register()


@hydra.main(config_path=str(CONF), config_name="solve", execution_whitelist=ANY_TARGET)
def main(config: DictConfig) -> float:
    """Returns the objective."""
    with hydra_job() as (folder, overrides):
        settings = checked_settings(config)
        with folder.claimed(new=True):
            # Numba and scikit-learn take a second to import, so they wait for sound settings.
            preload("noisebatch.linear.run")
            from noisebatch.linear.run import fit_file  # launchers cannot pickle a lazy import

            return fit_file(settings, folder, overrides)


if __name__ == "__main__":
    run_command(main)
