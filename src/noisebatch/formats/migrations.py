"""Everything that an earlier format stored, brought up to date. Plain data in and out.

Format 1 named modules in its settings, keyed a checkpoint's parts by their classes' names, and kept
several estimates of the noise scale. Format 2 stores only names that no move of code can change.
"""

import os
import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from noisebatch.errors import InputError

FORMAT = 2
Stored = dict[str, Any]

# Format 1's built-in targets end in their option's name, but for these.
_OPTIONS = {"stronglyconvex": "strongly_convex", "sparse": "svmlight"}
_CALLBACKS = {"BatchResizer": "noise", "Recorder": "recorder", "Checkpointer": "checkpointer"}
_FILTER = ("inverse", "state_variance", "residual_variance", "mean_innovation", "recent_variance")
_DECODING = {"fit": "crop", "levels": "top_byte"}
_SPLITS = (("train", "training"), ("val", "valid", "validation"), ("test", "testing"))
_IMAGE_NAME = re.compile(r"(?is).*\.(jpe?g|jpe|jfif|png|bmp|gif|webp|avif|heic|tiff?|p[pgb]m)")
_AVERAGES = ("mean_variance", "mean_signal")


def format_of(stored: Stored, source: object) -> int:
    """What gives no number has format 1. One that is newer than ours is refused."""
    if (number := stored.get("format", 1)) not in range(1, FORMAT + 1):
        raise InputError(f"{source} was written by a newer noisebatch; upgrade to read it")
    return int(number)


def current_settings(stored: Stored, source: object) -> Stored:
    """From `.hydra/config.yaml`."""
    settings = {group: node for group, node in stored.items() if group != "format"}
    if "device" in settings:
        settings["device"] = {"compile": False, "deterministic": False} | settings["device"]
    if "betas" in settings.get("optimizer", {}):
        settings["optimizer"] = {"half_life": "steps"} | settings["optimizer"]
    if format_of(stored, source) > 1:
        return settings
    for node in (node for node in settings.values() if isinstance(node, dict)):
        if str(node.get("_target_")).startswith("noisebatch.") and node.get("name") != "custom":
            option = node.pop("_target_").removesuffix(".load").removesuffix("Controller")
            option = option.rpartition(".")[2].lower()
            node["name"] = _OPTIONS.get(option, option)
    if settings.get("noise", {}).get("engine") == "one_pass":  # it was another name for auto
        settings["noise"]["engine"] = "auto"
    controller = settings.get("controller")
    if isinstance(controller, dict) and "_target_" not in controller:
        fixed = controller.get("name") == "fixed"
        for key in ("C", "min_batch", "max_batch") if fixed else ():
            controller.pop(key, None)
        if controller.get("name") == "auto" or (fixed and controller.get("smoothing") == 0.8):
            controller["smoothing"] = None  # it was the Kalman filter that they acted on
    if "controller" in settings:
        _add_training_settings(settings)
    if "task" in (data := settings.get("data", {})) and data.get("name") != "custom":
        data["check_indices"] = True
    return settings


def _add_training_settings(settings: Stored) -> None:
    settings.update(freeze=[], keep_modes=False, init_from=None, working_dir=None)
    settings.update(best_by="loss", patience=None, final_weights="last")
    settings.setdefault("evaluation", {})["examples"] = "all"
    data = settings.get("data", {})
    if "flip" in data:
        data.update(mean=None, std=None)
    if data.get("name") in ("custom", "svmlight"):
        data["scale_targets"] = None
    if data.get("name") == "image_folder":
        data.update(_DECODING, layout="auto", ignore=[])
    if data.get("name") == "custom":
        data.update(allow_nan=False, collate_fn=None, target_key=None, ignore_keys=[])


def settings_as_trained(settings: Stored, spec: Stored) -> Stored:
    """For a resume: what format 1 took for granted, where today's defaults would refuse or differ.

    `spec` is `data.json` as it is stored.
    """
    if format_of(spec, "data.json") > 1:
        return settings
    data = dict(settings["data"])
    if data["name"] == "image_folder":
        at_the_top = all(Path(data["path"], name).is_dir() for name in spec["classes"])
        data["layout"] = "classes" if at_the_top else "splits"
        data["ignore"] = _passed_over(Path(data["path"]), at_the_top)
    if data["name"] == "svmlight":
        data.update(task="classification" if spec["classes"] else "regression", check_indices=False)
    if data["name"] == "custom":
        data["allow_nan"] = True
    if "scale_targets" in data:
        data["scale_targets"] = False
    return settings | {"data": data, "keep_modes": True}


def _passed_over(root: Path, has_classes: bool) -> list[str]:
    """What format 1 did not read of an image folder."""
    tops = {path.name.lower(): path for path in root.glob("*/")}
    splits = [next((tops[name] for name in names if name in tops), None) for names in _SPLITS]
    paths = [] if has_classes else [path for path in root.glob("*") if path not in splits]
    for folder, _, files in os.walk(root, followlinks=True):
        paths += [Path(folder, name) for name in files if not _IMAGE_NAME.fullmatch(name)]
    return [str(path.relative_to(root)) for path in paths]


def current_spec(stored: Stored, source: object) -> Stored:
    """From `data.json`."""
    spec = {key: value for key, value in stored.items() if key not in ("format", "fingerprints")}
    return spec if format_of(stored, source) > 1 else spec | _DECODING


def fingerprints_in(checkpoint: Path) -> list[str]:
    """Format 1 kept those of the data only there. They are plain text within its pickle."""
    with suppress(OSError, zipfile.BadZipFile, StopIteration), zipfile.ZipFile(checkpoint) as files:
        pickled = files.read(next(name for name in files.namelist() if name.endswith("data.pkl")))
        return re.findall(r"\d+ examples(?:, checksum \w{8})?", pickled.decode("latin-1"))
    return []


def current_checkpoint(stored: Stored, source: object) -> Stored:
    """From `checkpoints/last.ckpt`."""
    if format_of(stored, source) > 1:
        return stored
    callbacks = {_CALLBACKS[name]: state for name, state in stored["callbacks"].items()}
    callbacks["noise"] = current_noise_state(callbacks["noise"])
    callbacks["recorder"]["best"] = {}
    callbacks["recorder"]["sample_size"] = None
    data = stored.pop("ResizableData")
    return stored | {"callbacks": callbacks, "data": data}


def current_noise_state(stored: Stored) -> Stored:
    """A callback's meter and decider, in the application's checkpoints or in a user's own."""
    if format_of(stored, "the checkpoint") > 1:
        return stored
    control = {key.replace("bent_", "hessian_"): value for key, value in stored["control"].items()}
    layers = stored["layer_averages"].items()
    # The decider takes the numbers of its own estimator, and passes over the other's.
    both = zip((*_FILTER, *_AVERAGES), (*stored["tracker"], *stored["average"]), strict=True)
    decider = {key: stored[key] for key in ("steps", "history", "peak_rate")} | {
        "control": control,
        "estimate": dict(both),
        "layers": {name: dict(zip(_AVERAGES, pair, strict=True)) for name, pair in layers},
    }
    if tally := stored.get("tally"):  # its micro-batches counted for their losses' weights
        squares = tally["squares"].repeat(3)  # each becomes a pass of its own
        totals = tally["totals"][[0, 1, 1, 2, 0, 0, 0]]
        totals[5], totals[6] = float("nan"), 0
        tally = {"squares": squares, "totals": totals}
    meter = {
        "calibration": _current_calibration(*stored["calibration"]["counters"]),
        "tally": tally,
    }
    return stored | {"decider": decider, "meter": meter}


def current_adapter_state(stored: Stored) -> Stored:
    """What `AdaptiveBatch` keeps beside those: the sums of held windows' unscaled gradients."""
    if format_of(stored, "the checkpoint") > 1:
        return stored
    gradients, windows, _ = stored["held"]
    return stored | {
        "held": {"aside": gradients, "weight": float(windows), "unit": 1.0},
        "held_windows": windows,
        "joiner": {},
    }


def _current_calibration(readings: int, _: int, true: float, measured: float) -> Stored:
    """The ratio for BatchNorm, as the first of three comparisons."""
    ratio = {"count": min(readings, 1), "own": measured, "near": true, "far": true, "ceiling": true}
    comparisons = [ratio if true > 0 and measured > 0 else {}, {}, {}]
    counters = [readings, 0, False]
    return {
        "counters": counters,
        "latest": (0.0, [], 0),
        "sketches": [],
        "comparisons": comparisons,
    }
