"""The type and range of every setting. The values are in `conf/`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING, OmegaConf

from noisebatch.config.store import store_schemas

PRECISIONS = (
    *("32-true", "64-true", "bf16-mixed", "bf16-true", "16-mixed", "16-true"),
    *("32", "64", "bf16", "16"),
)
TASKS = ("auto", "classification", "regression")
WIDEST, DEEPEST = 1_000_000, 1000


def rule(requirement: str, holds: Callable[[Any], bool]) -> Any:
    """A field whose value, or each of whose items, must meet a requirement unless it is null."""
    return field(default=MISSING, metadata={"requirement": requirement, "holds": holds})


def positive() -> Any:
    return rule("positive", lambda value: 0 < value < math.inf)


def at_least(lowest: int) -> Any:
    return rule(f"at least {lowest}, and finite", lambda value: lowest <= value < math.inf)


def between(lowest: float, highest: float) -> Any:
    return rule(f"from {lowest} to {highest}", lambda value: lowest <= value <= highest)


def fraction() -> Any:
    return rule("in [0, 1)", lambda value: 0 <= value < 1)


def one_of(*choices: str) -> Any:
    return rule(f"one of {', '.join(choices)}", lambda value: value in choices)


@dataclass
class Option:
    """One choice in a config group."""

    name: str = MISSING
    _target_: str = MISSING


@dataclass
class Own(Option):
    """The user's own class. Keys that the schema does not know are its arguments."""


@dataclass
class OwnOrAuto(Own):
    _target_: str | None = None  # type: ignore[assignment]


@dataclass
class Sizes(Option):
    """The controllers check these ranges themselves."""

    batch_size: int = MISSING
    min_batch: int = MISSING
    max_batch: int = MISSING
    smoothing: float = MISSING
    coupling: str = MISSING


@dataclass
class Controller(Sizes):
    C: float = MISSING


@dataclass
class PID(Controller):
    kp: float = at_least(0)
    ki: float = positive()
    kd: float = at_least(0)


@dataclass
class Curvature(Controller):
    every: int = positive()


@dataclass
class Auto(Sizes):
    goal: str = MISSING
    step_cost: float | None = positive()


@dataclass
class Optimizer(Option):
    lr: float | None = positive()
    clip: float | None = positive()


@dataclass
class Momentum(Optimizer):
    momentum: float = fraction()
    weight_decay: float = at_least(0)


@dataclass
class SGD(Momentum):
    average: bool = MISSING


@dataclass
class SAM(Momentum):
    rho: float = at_least(0)


@dataclass
class SVRG(Momentum):
    iterate: str = one_of("last", "random")
    alpha: float = between(0, 1)
    final_alpha: float | None = between(0, 1)
    round_passes: float = positive()


@dataclass
class SAGA(Momentum):
    block_size: int | None = positive()
    table_gb: float = positive()


@dataclass
class Katyusha(Optimizer):
    convexity: float | None = at_least(0)
    round_passes: float = positive()


@dataclass
class FISTA(Optimizer):
    max_momentum: float | None = between(0, 1)


@dataclass
class AdamW(Optimizer):
    betas: list[float] = fraction()
    eps: float = positive()
    weight_decay: float = at_least(0)


@dataclass
class Schedule(Option):
    warmup: float = fraction()


@dataclass
class DecayingSchedule(Schedule):
    final: float = between(0, 1)


@dataclass
class ConvexSchedule(Option):
    radius: float | None = positive()
    gradient_bound: float | None = positive()
    variance: float | None = at_least(0)


@dataclass
class StronglyConvexSchedule(Option):
    smoothness: float | None = positive()
    convexity: float | None = positive()


@dataclass
class Device:
    name: str = one_of("auto", "cpu", "cuda", "mps", "ddp")
    precision: str = one_of(*PRECISIONS)
    threads: int | None = between(1, 1024)
    chunk_size: int | None = positive()


@dataclass
class DDP(Device):
    accelerator: str = one_of("auto", "cpu", "cuda")
    devices: int = between(1, 256)
    num_nodes: int = between(1, 4096)


@dataclass
class Data(Option):
    val_fraction: float = fraction()
    test_fraction: float = fraction()
    split_seed: int = at_least(0)


@dataclass
class Images(Data):
    crop: int = between(0, 256)
    flip: bool = MISSING


@dataclass
class Download(Images):
    path: str | None = MISSING
    cache: str = MISSING


@dataclass
class ImageFolder(Images):
    path: str = MISSING
    image_size: int = between(1, 4096)
    memory_gb: float = at_least(0)
    cache: str | None = MISSING
    workers: int = between(0, 256)


@dataclass
class Text(Data):
    path: str = MISSING
    context: int = between(1, WIDEST)
    encoding: str = MISSING


@dataclass
class Svmlight(Data):
    path: str = MISSING
    val_path: str | None = MISSING
    test_path: str | None = MISSING
    task: str = one_of(*TASKS)


@dataclass
class OwnData(Data, Own):
    path: str | None = MISSING
    val: Any = MISSING
    test: Any = MISSING
    task: str = one_of(*TASKS)
    num_classes: int | None = at_least(2)
    stream_holdout: int = positive()
    workers: int = between(0, 256)


@dataclass
class Linear(Option):
    bias: bool = MISSING


@dataclass
class MLP(Option):
    widths: list[int] = between(1, WIDEST)
    dropout: float = fraction()


@dataclass
class CNN(MLP):
    hidden: int = between(1, WIDEST)


@dataclass
class ResNet(Option):
    widths: list[int] = between(1, WIDEST)
    blocks: int = between(1, DEEPEST)


@dataclass
class Transformer(Option):
    width: int = between(1, WIDEST)
    depth: int = between(1, DEEPEST)
    heads: int = positive()
    dropout: float = fraction()


@dataclass
class Noise:
    micro_batch: int = positive()
    engine: str = one_of("auto", "one_pass", "loop")
    every: int | None = positive()
    per_layer: bool = MISSING


@dataclass
class Penalty:
    l2: float = at_least(0)
    l1: float = at_least(0)


@dataclass
class Budget:
    steps: int | None = positive()
    samples: int | None = positive()
    epochs: float | None = positive()
    grad_evals: int | None = positive()
    seconds: float | None = positive()


@dataclass
class Checkpoint:
    every_steps: int = positive()


@dataclass
class Evaluation:
    times: int = positive()


@dataclass
class Config:
    controller: Any = MISSING
    optimizer: Any = MISSING
    schedule: Any = MISSING
    device: Any = MISSING
    data: Any = MISSING
    model: Any = MISSING
    loss: Any = MISSING
    metric: Any = MISSING
    noise: Noise = field(default_factory=Noise)
    penalty: Penalty = field(default_factory=Penalty)
    budget: Budget = field(default_factory=Budget)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    evaluation: Evaluation = field(default_factory=Evaluation)
    seed: int = between(0, 2**32 - 1)
    resume: str | None = None
    progress_bar: bool = MISSING


def _choose(option: str, wanted: str, then: Any, otherwise: Any) -> Any:
    return then if option in wanted.split() else otherwise


def register() -> None:
    """Give the YAML files each class above, and `${if_in:x,a b,then,else}`."""
    OmegaConf.register_new_resolver("if_in", _choose, replace=True)
    store_schemas(v for v in globals().values() if isinstance(v, type) and v.__module__ == __name__)
