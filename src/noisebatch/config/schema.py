"""The type and range of every setting. The values are in `conf/`, or in the controllers."""

from typing import Any, NamedTuple

from noisebatch import errors
from noisebatch.noise.engines import ENGINES


class Setting(NamedTuple):
    """A value, or each item of a list, must meet the requirement unless it is null."""

    kind: Any
    requirement: errors.Requirement | None = None

    @property
    def or_null(self) -> Setting:
        return self._replace(kind=self.kind | None)


def between(lowest: float, highest: float, kind: Any = int) -> Setting:
    return Setting(kind, errors.between(lowest, highest))


def one_of(choices: str) -> Setting:
    return Setting(str, errors.one_of(*choices.split()))


def or_words(number: Setting, words: str) -> Setting:
    plain = number.requirement
    assert plain is not None
    text = f"{plain.words}, or one of {', '.join(words.split())}"
    return Setting(Any, errors.Requirement(text, lambda v: v in words.split() or plain.holds(v)))


Schema = dict[str, Any]  # settings, or further schemas, by name

TEXT, TEXTS, FLAG, ANY = Setting(str), Setting(list[str]), Setting(bool), Setting(Any)
COUNT, POSITIVE = Setting(int, errors.POSITIVE), Setting(float, errors.POSITIVE)
SIZE, FRACTION = Setting(float, errors.NOT_NEGATIVE), Setting(float, errors.FRACTION)
UNIT, SEED, WORKERS = between(0, 1, float), between(0, 2**32 - 1), between(0, 256)
WIDTH, WIDTHS, DEPTH = between(1, 10**6), between(1, 10**6, list[int]), between(1, 1000)
TASK = one_of("auto classification regression")
PRECISION = one_of("32-true 64-true bf16-mixed bf16-true 16-mixed 16-true 32 64 bf16 16")
_ONLY_CUSTOM = "custom (an argument of that name is given as +GROUP.kwargs.name=...)"
OWN = Setting(str, errors.Requirement(_ONLY_CUSTOM, lambda name: name == "custom"))
SOLVER = one_of("auto newton saga svrg katyusha sgd gd fista")

OPTION: Schema = {"name": TEXT, "_target_": TEXT}  # one choice in a config group
OPTIMIZER = dict(
    OPTION, lr=or_words(POSITIVE, "auto usual budget"), usual_lr=POSITIVE, clip=POSITIVE.or_null
)
ADAM = dict(OPTIMIZER, betas=Setting(list[float], errors.FRACTION), eps=POSITIVE) | {
    "half_life": one_of("examples steps")
}
MOMENTUM = dict(OPTIMIZER, momentum=FRACTION, weight_decay=SIZE)
DEVICE: Schema = {
    "name": one_of("auto cpu cuda mps ddp"),
    "precision": PRECISION,
    "threads": between(1, 1024).or_null,
    "chunk_size": COUNT.or_null,
    "compile": FLAG,
    "deterministic": FLAG,
}
DATA = dict(OPTION, val_fraction=FRACTION, test_fraction=FRACTION, split_seed=SEED)
IMAGES = dict(DATA, crop=between(0, 256), flip=FLAG) | {
    "mean": between(0, 1, list[float]).or_null,
    "std": Setting(list[float], errors.POSITIVE).or_null,
}
FILES: Schema = {"path": TEXT, "test_path": TEXT.or_null, "task": TASK, "check_indices": FLAG}
GROUPS = ("controller", "optimizer", "schedule", "device", "data", "model", "loss", "metric")

# Under these, a key that the schema does not know is an argument of the user's `_target_`.
CUSTOM: dict[str, Schema] = {
    "Custom": dict(OPTION, name=OWN),
    "Timm": dict(OPTION, arch=TEXT, pretrained=FLAG, freeze_batch_norm=FLAG),
    "CustomOrAuto": dict(OPTION, _target_=TEXT.or_null),
    "CustomData": dict(DATA, name=OWN, path=TEXT.or_null, val=ANY, test=ANY, task=TASK)
    | {"num_classes": between(2, 10**6).or_null, "stream_holdout": COUNT, "workers": WORKERS}
    | {"allow_nan": FLAG, "collate_fn": ANY, "target_key": TEXT.or_null, "ignore_keys": TEXTS}
    | {"scale_targets": FLAG.or_null},
}

SCHEMAS: dict[str, Schema] = CUSTOM | {
    "Momentum": MOMENTUM,
    "SGD": dict(MOMENTUM, average=FLAG),
    "SAM": dict(MOMENTUM, rho=SIZE),
    "SVRG": dict(MOMENTUM, iterate=one_of("last random"), alpha=UNIT, final_alpha=UNIT.or_null)
    | {"round_passes": POSITIVE},
    "SAGA": dict(MOMENTUM, block_size=COUNT.or_null, table_gb=POSITIVE),
    "Katyusha": dict(OPTIMIZER, convexity=SIZE.or_null, round_passes=POSITIVE),
    "FISTA": dict(OPTIMIZER, max_momentum=UNIT.or_null),
    "AdamW": dict(ADAM, weight_decay=SIZE),
    "Muon": dict(ADAM, momentum=FRACTION)
    | {"weight_decay": or_words(SIZE, "budget"), "block": COUNT.or_null},
    "Schedule": dict(OPTION, warmup=FRACTION),
    "DecayingSchedule": dict(OPTION, warmup=FRACTION, final=UNIT),
    "ConvexSchedule": dict(OPTION, radius=POSITIVE.or_null, gradient_bound=POSITIVE.or_null)
    | {"variance": SIZE.or_null},
    "StronglyConvexSchedule": dict(OPTION, smoothness=POSITIVE.or_null, convexity=POSITIVE.or_null),
    "Device": DEVICE,
    "DDP": dict(DEVICE, accelerator=one_of("auto cpu cuda"), devices=between(1, 256))
    | {"num_nodes": between(1, 4096)},
    "Images": IMAGES,
    "Download": dict(IMAGES, path=TEXT.or_null, cache=TEXT),
    "ImageFolder": dict(IMAGES, path=TEXT, image_size=between(1, 4096).or_null, memory_gb=SIZE)
    | {"cache": TEXT.or_null, "workers": WORKERS, "layout": one_of("auto classes splits")}
    | {"fit": one_of("squash pad crop"), "levels": ANY, "ignore": TEXTS},
    "Text": dict(DATA, path=TEXT, context=WIDTH, encoding=TEXT),
    "Svmlight": dict(DATA, **FILES, val_path=TEXT.or_null, scale_targets=FLAG.or_null),
    "Table": dict(DATA, path=TEXT, target=TEXT, val_path=TEXT.or_null, test_path=TEXT.or_null)
    | dict.fromkeys(("ignore", "numeric", "categorical", "missing"), TEXTS)
    | {"task": TASK, "encoding": TEXT, "header": FLAG, "decimal": one_of("point comma").or_null}
    | {"day_first": FLAG.or_null, "scale_targets": FLAG},
    "Linear": dict(OPTION, bias=FLAG),
    "MLP": dict(OPTION, widths=WIDTHS, dropout=FRACTION),
    "CNN": dict(OPTION, widths=WIDTHS, dropout=FRACTION, hidden=WIDTH),
    "ResNet": dict(OPTION, widths=WIDTHS, blocks=DEPTH),
    "Transformer": dict(OPTION, width=WIDTH, depth=DEPTH, heads=COUNT, dropout=FRACTION),
    "Config": {
        **dict.fromkeys(GROUPS, ANY),
        "noise": {"micro_batch": COUNT, "engine": Setting(str, errors.one_of(*ENGINES))}
        | {"every": COUNT.or_null, "per_layer": FLAG},
        "penalty": {"l2": SIZE, "l1": SIZE},
        "budget": {"steps": COUNT.or_null, "samples": COUNT.or_null, "epochs": POSITIVE.or_null}
        | {"grad_evals": COUNT.or_null, "seconds": POSITIVE.or_null},
        "checkpoint": {"every_steps": COUNT},
        "evaluation": {
            "times": COUNT,
            "examples": or_words(Setting(int, errors.whole_from(1)), "auto all"),
        },
        "default_lr": one_of("auto usual budget"),
        "best_by": one_of("loss metric"),
        "patience": COUNT.or_null,
        "final_weights": one_of("auto last best"),
        "init_from": TEXT.or_null,
        "freeze": TEXTS,
        "keep_modes": FLAG,
        "seed": SEED,
        "resume": TEXT.or_null,
        "progress_bar": FLAG,
    },
    "Solve": {
        "data": FILES,
        "model": {"bias": FLAG},
        "penalty": dict.fromkeys(("l2", "l1"), between(0, 1e100, float).or_null),
        "solver": SOLVER,
        "tol": POSITIVE,
        "max_iter": COUNT,
        "seed": SEED,
        "progress_bar": FLAG,
    },
}
