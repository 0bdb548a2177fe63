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


def timm_model(spec: DataSpec, arch: str, pretrained: bool = True, **options: Any) -> nn.Module:
    sizes = {"in_chans": spec.image_shape("timm")[0], "num_classes": spec.outputs}
    with _timm(arch) as timm:
        return cast(nn.Module, timm.create_model(arch, pretrained, **sizes, **options))


def expected_images(arch: str) -> dict[str, Any]:
    """The `image_size`, `mean` and `std` that the weights were trained with."""
    with _timm(arch) as timm:
        known = timm.get_pretrained_cfg(arch)
        given = vars(known) if known else timm.create_model(arch).pretrained_cfg
    return {"image_size": given["input_size"][-1], "mean": [*given["mean"]], "std": [*given["std"]]}
