"""Train with a noise-controlled batch size: `python -m noisebatch.train controller.C=100`."""

from contextlib import nullcontext
from pathlib import Path

import hydra
from omegaconf import DictConfig

from noisebatch.config.build import CONF
from noisebatch.config.check import resumed_settings, training_settings
from noisebatch.config.command_line import hydra_job, run_command
from noisebatch.config.startup import preload
from noisebatch.config.store import register
from noisebatch.runs.folder import RunFolder
from noisebatch.runs.working_dir import working_in
from noisebatch.training.launch import node_rank, train_on_ranks

register()


@hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")
def main(config: DictConfig) -> float:
    """Returns the final validation loss, for Hydra's sweepers to minimise."""
    with hydra_job() as (folder, overrides):
        return _run(config, folder, overrides)


def _run(config: DictConfig, folder: RunFolder, overrides: list[str]) -> float:
    new = config.resume is None
    if new:
        settings = training_settings(config)
    else:
        folder = RunFolder(Path(config.resume).expanduser().absolute())
        settings = resumed_settings(folder.read_config_to_resume(), config, overrides)
    with (
        folder.claimed(new) if node_rank(settings["device"]) == 0 else nullcontext(),
        working_in(settings["working_dir"]),
    ):
        if settings["device"]["name"] == "ddp":
            return train_on_ranks(settings, folder, overrides if new else None)
        # Importing torch takes seconds, so it waits until the settings are known to be sound.
        preload("noisebatch.training.run")
        from noisebatch.training.run import train

        return train(settings, folder, overrides if new else None)


if __name__ == "__main__":
    run_command(main)
