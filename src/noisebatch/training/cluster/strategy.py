"""Lightning's DDP, less the messages that a run sends by itself."""

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy

from noisebatch.tensors.ranks import Ranks


class ManualReduceDDP(DDPStrategy):
    """Leaves the reducer to the objective, which knows which chunk and term is the last."""

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        # Signals travel in the step's message. Lightning's own would make each step wait.
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]

    def configure_ddp(self) -> None:
        assert self.model is not None
        ranks = Ranks(self.global_rank, self.world_size)
        ranks.follow_leader([*self.model.parameters(), *self.model.buffers()])
