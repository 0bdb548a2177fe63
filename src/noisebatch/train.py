"""Train with a noise-controlled batch size: `python -m noisebatch.train controller.C=100`."""

from contextlib import nullcontext
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from noisebatch.config.build import ANY_TARGET, CONF
from noisebatch.config.check import resumed_settings, training_settings
from noisebatch.config.command_line import hydra_job, run_command
from noisebatch.config.startup import preload
from noisebatch.config.store import register
from noisebatch.errors import InputError
from noisebatch.runs.folder import RunFolder
from noisebatch.runs.working_dir import working_in
from noisebatch.training.cluster.joining import is_launched, train_as_rank
from noisebatch.training.cluster.launch import node_rank, train_on_ranks

register()


@hydra.main(config_path=str(CONF), config_name="config", execution_whitelist=ANY_TARGET)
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
    if is_launched(settings["device"]):
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            raise InputError("ranks that torchrun or srun started cannot sweep; use -m device=ddp")
        return train_as_rank(settings, folder, overrides if new else None)
    with (
        folder.claimed(new) if node_rank(settings["device"]) == 0 else nullcontext(),
        working_in(settings["working_dir"]),
    ):
        if settings["device"]["name"] == "ddp":
            return train_on_ranks(settings, folder, overrides if new else None)
        # Importing torch takes seconds, so it waits until the settings are known to be sound.
        preload("noisebatch.training.run")
        from noisebatch.training.run import train  # launchers cannot pickle a lazy import

        return train(settings, folder, overrides if new else None)


if __name__ == "__main__":
    run_command(main)
