"""The image models of timm, with a new last layer for the data's classes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from torch import nn

from noisebatch.data.spec import DataSpec
from noisebatch.errors import InputError


@contextmanager
def _timm(arch: str) -> Iterator[Any]:
    try:
        import timm  # optional, and slow to import
    except ImportError:
        raise InputError('model=timm needs timm: pip install "noisebatch[timm]"') from None
    try:
        yield timm
    except Exception as error:  # timm, the hub's client and its HTTP library each have their own
        raise InputError(f"model.arch={arch}: timm cannot load it: {error}") from error


def timm_model(
    spec: DataSpec, arch: str, pretrained: bool, freeze_batch_norm: bool, **options: Any
) -> nn.Module:
    sizes = {"in_chans": spec.image_shape("timm")[0], "num_classes": spec.outputs}
    with _timm(arch) as timm:
        model = cast(nn.Module, timm.create_model(arch, pretrained, **sizes, **options))
    for module in model.modules():
        if freeze_batch_norm and isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.requires_grad_(False).eval()
    return model


def expected_images(arch: str) -> dict[str, Any]:
    """The `image_size`, `mean` and `std` that the weights were trained with."""
    with _timm(arch) as timm:
        known = timm.get_pretrained_cfg(arch)
        given = vars(known) if known else timm.create_model(arch).pretrained_cfg
    return {"image_size": given["input_size"][-1], "mean": [*given["mean"]], "std": [*given["std"]]}
