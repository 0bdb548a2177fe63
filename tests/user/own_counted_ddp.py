"""The application as one of torchrun's ranks. It prints what each step sends and waits for."""

import json

from harness.counting import Counts, as_on_a_gpu
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from noisebatch import train
from noisebatch.training.learner import Learner

step, counts, steps = Learner.training_step, [], []


def bucket_sent(_, bucket):
    counts[0].collectives.append("bucket")
    future = allreduce_hook(None, bucket)
    counts[0].collectives.pop()
    return future


def counted(learner, draw):
    if not counts:
        counts.extend([Counts(learner.parameters()).__enter__(), learner])
        learner.objective._reducer._ddp.register_comm_hook(None, bucket_sent)
        first_layer = next(learner.model.parameters())
        first_layer.register_hook(lambda _: counts[0].collectives.append("end of backward"))
    counts[0].next_step()
    steps.append({"sent": counts[0].collectives, "waits": counts[0].waits})
    return step(learner, draw)


Learner.training_step = counted
with as_on_a_gpu():
    train.main()
counts[0].__exit__(None, None, None)
if counts[1].global_rank == 0:
    print(json.dumps(steps))
