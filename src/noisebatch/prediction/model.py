"""A finished run's model, ready to use."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from noisebatch.config.build import Settings
from noisebatch.data.preparation import in_own_units, prepare_inputs
from noisebatch.data.spec import DataSpec
from noisebatch.errors import InputError, one_of
from noisebatch.prediction.examples import Examples, examples_of
from noisebatch.runs.folder import RunFolder
from noisebatch.runs.working_dir import working_in
from noisebatch.tensors.nested import map_tensors, tensors_in
from noisebatch.tensors.partition import Partition
from noisebatch.tensors.random_streams import random_streams_restored
from noisebatch.training.model.building import build_model
from noisebatch.training.model.outputs import gives_probabilities, has_separate_labels, logits_of
from noisebatch.training.model.weights import load_tensors


class TrainedModel(nn.Module):
    """The network behind the preprocessing that it was trained with.

    A model of images takes a list of files or PIL images, or a tensor shaped (N, C, H, W): uint8,
    or floats from 0 to 1. A model of text takes a list of strings. One of a table takes a file, a
    DataFrame or rows. One of svmlight data takes a file, or a NumPy or SciPy matrix. Any other
    takes a batch of its data set's inputs.

    Attributes:
        network: the bare module, whose `state_dict` is `model.pt`.
        classes: the class names in the order of the outputs, or None for regression.
    """

    def __init__(self, network: nn.Module, spec: DataSpec, settings: Settings) -> None:
        super().__init__()
        self.network, self.spec, self.classes = network, spec, spec.classes
        self.settings = settings

    def preprocess(self, inputs: Any) -> Any:
        examples = examples_of(inputs, self.spec, self.settings["data"])
        return self._prepared(examples, slice(0, examples.size))

    def _prepared(self, examples: Examples, rows: slice) -> Any:
        like = next(self.parameters())
        inputs = map_tensors(lambda tensor: tensor.to(like.device), examples.take(rows))
        return prepare_inputs(inputs, self.spec, like.dtype)

    def forward(self, inputs: Any) -> Any:
        return in_own_units(self.network(self.preprocess(inputs)), self.spec)

    def outputs_by_batch(self, examples: Examples) -> Iterator[Any]:
        for rows in Partition(examples.size, examples.batch):
            with torch.no_grad():
                outputs = logits_of(self.network(self._prepared(examples, rows)))
            yield in_own_units(outputs, self.spec)

    def _outputs(self, inputs: Any) -> Any:
        parts = list(self.outputs_by_batch(examples_of(inputs, self.spec, self.settings["data"])))
        if len(parts) == 1:
            return parts[0]
        columns = zip(*map(tensors_in, parts), strict=True)
        return map_tensors(lambda _: torch.cat(next(columns)), parts[0])

    def predict(self, inputs: Any) -> Any:
        """Each example's class name or, for regression, its outputs."""
        if self.classes is None:
            return self._outputs(inputs)
        return np.array(self.classes, object)[self.predict_proba(inputs).argmax(-1)].tolist()

    def predict_proba(self, inputs: Any) -> NDArray[np.float64]:
        """Each example's probabilities, in the order of `classes`."""
        if self.classes is None:
            raise InputError("a regression has no probabilities; use predict")
        return self.probabilities(self._outputs(inputs))

    def probabilities(self, outputs: Tensor) -> NDArray[np.float64]:
        outputs = (outputs.unsqueeze(1) if outputs.ndim == 1 else outputs).cpu().double()
        single = outputs.shape[-1] == 1
        if not gives_probabilities(self.settings):
            separate = single or has_separate_labels(self.settings)
            outputs = outputs.sigmoid() if separate else outputs.softmax(-1)
        if single:
            outputs = torch.cat([1 - outputs, outputs], -1)
        return outputs[..., : len(self.classes or ())].numpy()


def load_model(run_dir: str | Path, weights: str | None = None) -> TrainedModel:
    """Load a finished run's model, on the CPU and in evaluation mode.

    `weights` is `best` or `last`; without it, they are those of the run's final figures.
    This imports the class that the run's `model._target_` names, so load only runs that you trust.
    """
    one_of("best", "last", None).check(weights=weights)
    folder = RunFolder(Path(run_dir).expanduser())
    settings = folder.read_training_config()
    if not folder.weights.exists():
        raise InputError(f"{folder.path} has no model.pt, since the run has not finished")
    spec, own = DataSpec(**folder.read_spec()), settings["model"]["name"] == "custom"
    with random_streams_restored(), working_in(settings["working_dir"] if own else None):
        network = build_model(settings, spec, blank=True)
    stored = load_tensors(folder.weights_file(weights))
    dtypes = (t.dtype for t in stored.values() if isinstance(t, Tensor) and t.is_floating_point())
    network.to(next(dtypes)).load_state_dict(stored)
    return TrainedModel(network, spec, settings).eval()
