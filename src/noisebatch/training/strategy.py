"""Lightning's DDP, with the gradient's all-reduce left to the objective."""

from lightning.pytorch.strategies import DDPStrategy

from noisebatch.tensors.ranks import Ranks


class ManualReduceDDP(DDPStrategy):
    """Wraps nothing: torch's wrapper would reduce for each chunk, term and replay."""

    def configure_ddp(self) -> None:
        assert self.model is not None
        ranks = Ranks(self.global_rank, self.world_size)
        ranks.follow_leader([*self.model.parameters(), *self.model.buffers()])
