"""A finished run's model, ready to use."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array, issparse
from torch import Tensor, nn

from noisebatch.data.images.decoding import Decoder, ImageSource
from noisebatch.data.preparation import prepare_inputs
from noisebatch.data.sources.sparse import as_inputs
from noisebatch.data.spec import DataSpec
from noisebatch.errors import InputError
from noisebatch.runs.folder import RunFolder
from noisebatch.tensors.nested import map_tensors
from noisebatch.tensors.random_streams import random_streams_restored
from noisebatch.training.assembly import build_model
from noisebatch.training.callbacks.checkpoints import load_tensors
from noisebatch.training.task import decision_threshold


class TrainedModel(nn.Module):
    """The network behind the preprocessing that it was trained with.

    A model of images takes a list of files or PIL images, or a tensor shaped (N, C, H, W): uint8,
    or floats from 0 to 1. A model of text takes a list of strings. One of svmlight data takes a
    NumPy or SciPy matrix. Any other takes a batch of its data set's inputs.

    Attributes:
        network: the bare module, whose `state_dict` is `model.pt`.
        classes: the class names in the order of the outputs, or None for regression.
    """

    def __init__(self, network: nn.Module, spec: DataSpec, threshold: float) -> None:
        super().__init__()
        self.network, self.spec, self.classes = network, spec, spec.classes
        self._threshold = threshold

    def preprocess(self, inputs: Any) -> Any:
        like = next(self.parameters())
        if issparse(inputs) or self.spec.kind == "sparse":
            inputs = map_tensors(lambda tensor: tensor.to(like.device), self._rows(inputs))
        if isinstance(inputs, np.ndarray):
            inputs = inputs.tolist() if inputs.dtype.kind in "OU" else torch.from_numpy(inputs)
        if self.spec.kind == "image":
            inputs = self._pixels(inputs).to(like.device)
        if self.spec.kind == "text" and not isinstance(inputs, Tensor):
            inputs = self._ids(inputs).to(like.device)
        return prepare_inputs(inputs, self.spec, like.dtype)

    def forward(self, inputs: Any) -> Any:
        return self.network(self.preprocess(inputs))

    @torch.no_grad()
    def predict(self, inputs: Any) -> Any:
        """Each example's class name or, for regression, its outputs."""
        outputs = self(inputs)
        if self.classes is None:
            return outputs
        outputs = outputs.unsqueeze(1) if outputs.ndim == 1 else outputs
        labels = outputs[..., 0] > self._threshold if outputs.shape[-1] == 1 else outputs.argmax(-1)
        return np.array(self.classes)[labels.long().cpu().numpy()].tolist()

    def _rows(self, inputs: Any) -> Any:
        rows = csr_array(inputs)
        if list(rows.shape[1:]) != self.spec.input_shape:
            raise InputError(
                f"expected rows of shape {self.spec.input_shape}, not {rows.shape[1:]}"
            )
        return as_inputs(rows)

    def _ids(self, texts: Sequence[str]) -> Tensor:
        assert self.classes is not None and self.spec.input_shape is not None
        context = self.spec.input_shape[0]
        if isinstance(texts, str) or len({*map(len, texts)}) != 1 or len(texts[0]) > context:
            raise InputError(f"expected a list of strings of one length, at most {context}")
        if unknown := set("".join(texts)) - set(self.classes):
            raise InputError(f"the training text did not have the character {min(unknown)!r}")
        return torch.tensor([[self.classes.index(letter) for letter in text] for text in texts])

    def _pixels(self, images: Tensor | Sequence[ImageSource]) -> Tensor:
        shape = self.spec.image_shape("this")
        listed = images if isinstance(images, list | tuple) else ()
        if listed and all(isinstance(image, ImageSource) for image in listed):
            decode = Decoder(shape[1], shape[0], self.spec.fit, self.spec.levels)
            return torch.from_numpy(np.stack([decode(image) for image in listed]))
        if not isinstance(images, Tensor) or images.shape[1:] != shape:
            raise InputError(
                f"expected a list of files or PIL images, or a tensor shaped (N, *{shape})"
            )
        if images.is_floating_point():
            if images.min() < 0 or images.max() > 1:
                raise InputError("floating-point images must lie between 0 and 1, as they are")
            images = images * 255
        return images.permute(0, 2, 3, 1).contiguous()


def load_model(run_dir: str | Path) -> TrainedModel:
    """Load a finished run's model, on the CPU and in evaluation mode.

    This imports the class that the run's `model._target_` names, so load only runs that you trust.
    """
    folder = RunFolder(Path(run_dir))
    settings = folder.read_training_config()
    if not folder.weights.exists():
        raise InputError(f"{folder.path} has no model.pt, since the run has not finished")
    spec = DataSpec(**folder.read_spec())
    with random_streams_restored():
        network = build_model(settings, spec)
    weights = load_tensors(folder.weights)
    dtypes = (t.dtype for t in weights.values() if isinstance(t, Tensor) and t.is_floating_point())
    network.to(next(dtypes)).load_state_dict(weights)
    return TrainedModel(network, spec, decision_threshold(settings)).eval()
