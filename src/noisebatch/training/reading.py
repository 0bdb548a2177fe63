"""The data that a run's settings describe, with the preprocessing that its weights expect."""

from dataclasses import fields, replace
from typing import Any, cast

from noisebatch.config.build import Settings, as_input_error, build, build_callable, build_custom
from noisebatch.config.schema import CUSTOM
from noisebatch.data.collation import Collator
from noisebatch.data.images.pixels import Augmentation
from noisebatch.data.sources import custom
from noisebatch.data.spec import DataSpec
from noisebatch.data.splits import Holdout, Splits
from noisebatch.data.survey import target_scale
from noisebatch.errors import InputError
from noisebatch.models.pretrained import expected_images

_APPLIED_HERE = ("mean", "std", "scale_targets")


def fields_in(node: Settings, kind: Any) -> Settings:
    return {field.name: node[field.name] for field in fields(kind) if field.name in node}


def build_splits(settings: Settings, earlier: DataSpec | None = None) -> Splits:
    """`earlier` is the spec that the run's first weights were trained with."""
    node = settings["data"]
    holdout = Holdout(**fields_in(node, Holdout))
    given = {key: value for key, value in node.items() if value is not None}
    node = node | {k: v for k, v in _expected(settings, earlier).items() if k in node} | given
    if node["name"] == "custom":
        splits = _custom_splits(node, holdout, own_loss=settings["loss"]["_target_"] is not None)
    else:
        others = [*fields_in(node, Holdout), *fields_in(node, Augmentation), *_APPLIED_HERE]
        more = {"columns": earlier.columns} if earlier and node["name"] == "table" else {}
        splits = cast(Splits, build({"data": node}, "data", holdout, skip=others, **more))
    spec = splits.spec
    if spec.kind == "image":
        mean, std = (_per_channel(node, key, spec) for key in ("mean", "std"))
        spec = replace(spec, mean=mean or spec.mean, std=std or spec.std)
    if spec.classes is None:
        spec = replace(spec, target_scale=_target_scale(settings, splits, earlier))
    return replace(splits, spec=spec)


def _expected(settings: Settings, earlier: DataSpec | None) -> Settings:
    """Values for the settings that were left at null."""
    model = settings["model"]
    expected = expected_images(model["arch"]) if model["name"] == "timm" else {}
    if earlier is not None and earlier.kind == "image":
        expected = {"image_size": earlier.image_shape("this")[-1], "levels": earlier.levels}
        expected |= {"mean": earlier.mean, "std": earlier.std}
    return {"image_size": 32} | expected


def _per_channel(node: Settings, key: str, spec: DataSpec) -> list[float] | None:
    values, channels = node.get(key), spec.image_shape("this")[0]
    if values is None:
        return None
    if len(values) not in (1, 3):
        raise InputError(f"data.{key} must have one number, or one for each of three channels")
    return values if len(values) == channels else [sum(values) / len(values)] * channels


def _target_scale(
    settings: Settings, splits: Splits, earlier: DataSpec | None
) -> list[list[float]] | None:
    data, model = settings["data"], settings["model"]["name"]
    spec, wanted = splits.spec, data.get("scale_targets")
    if earlier and (earlier.classes, earlier.outputs, earlier.target) == (
        None,
        spec.outputs,
        spec.target,
    ):
        return earlier.target_scale
    if wanted is None:
        wanted = model not in ("custom", "linear") and settings["loss"]["_target_"] is None
    return target_scale(splits.train) if wanted else None


def _custom_splits(node: Settings, holdout: Holdout, own_loss: bool) -> Splits:
    ours = CUSTOM["CustomData"].keys() - {"_target_"}
    train = build_custom(node, "data", skip=ours if node["path"] is None else ours - {"path"})
    val, test = (node[key] and build_custom(node[key], f"data.{key}") for key in ("val", "test"))
    function = node["collate_fn"] and build_callable(node["collate_fn"], "data.collate_fn")
    collate = Collator(function, node["target_key"], tuple(node["ignore_keys"]))
    keys = ("task", "num_classes", "stream_holdout", "workers", "allow_nan")
    options = {key: node[key] for key in keys}
    with as_input_error(f"data._target_={node['_target_']}"):
        return custom.load(holdout, train, val, test, collate=collate, own_loss=own_loss, **options)
