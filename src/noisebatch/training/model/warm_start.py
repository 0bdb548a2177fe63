"""`init_from`: an earlier run's weights in a new model, whose classes may be others."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor, nn

from noisebatch.config.build import Settings
from noisebatch.data.spec import DataSpec
from noisebatch.errors import InputError, some_of
from noisebatch.runs.folder import RunFolder
from noisebatch.training.model.weights import Weights, load_tensors


@dataclass(frozen=True)
class EarlierRun:
    folder: RunFolder
    spec: DataSpec

    @classmethod
    def of(cls, settings: Settings, resumed: RunFolder | None) -> EarlierRun | None:
        """A run that is `resumed` stands in for the one that it began from, which may be gone."""
        if settings["init_from"] is None:
            return None
        folder = resumed or RunFolder(Path(settings["init_from"]))
        return cls(folder, DataSpec(**folder.read_spec()))

    def weights(self) -> Weights:
        """Those that it delivered or, if it did not finish, those of its checkpoint."""
        if self.folder.weights.exists():
            return load_tensors(self.folder.weights)
        stored = load_tensors(self.folder.checkpoint)["state_dict"].items()
        return {key.removeprefix("model."): v for key, v in stored if key.startswith("model.")}

    def load_into(self, model: nn.Module, spec: DataSpec) -> None:
        """A class that both runs have keeps its weights, and the others start afresh."""
        earlier, own = self.weights(), model.state_dict()
        if strangers := sorted(earlier.keys() ^ own.keys()):
            raise InputError(f"init_from: only one of the two models has {some_of(strangers)}")
        if len({self.spec.first_index, spec.first_index} - {None}) > 1:
            raise InputError("init_from: one run's features count from 0, and the other's from 1")
        if (self.spec.classes, self.spec.outputs) != (spec.classes, spec.outputs):
            for name in _class_weights(model, spec):
                earlier[name] = self._by_class(earlier[name], own[name], spec)
        for name, weight in own.items():
            if isinstance(weight, Tensor) and weight.shape != earlier[name].shape:
                raise InputError(
                    f"init_from: {name} has the shape {list(earlier[name].shape)} in "
                    f"{self.folder.path}, and {list(weight.shape)} here; the model and the form "
                    "of its inputs must be the same"
                )
        model.load_state_dict(earlier)

    def _by_class(self, earlier: Tensor, fresh: Tensor, spec: DataSpec) -> Tensor:
        if earlier.shape[1:] != fresh.shape[1:]:
            return earlier
        rows = {name: row for row, name in enumerate(self.spec.classes or ())}
        names, merged = spec.classes or [], fresh.clone()
        if (len(earlier), len(fresh)) == (len(rows), len(names)):
            for row, name in enumerate(names):
                if name in rows:
                    merged[row] = earlier[rows[name]]
        return merged


def _class_weights(model: nn.Module, spec: DataSpec) -> list[str]:
    """The names of the tensors with a row for each output: the last layer's, and an alphabet's."""
    layers = [
        (prefix, module)
        for prefix, module in model.named_modules()
        if {weight.shape[:1] for weight in module.parameters(recurse=False)}
        in ({(spec.outputs,)}, {(1,)})
    ]
    tables = [(prefix, module) for prefix, module in layers if isinstance(module, nn.Embedding)]
    heads = [layer for layer in layers if layer not in tables][-1:]
    if not heads:
        raise InputError("init_from: the classes differ, and the model has no layer to renew")
    return [
        name
        for prefix, module in heads + (tables[:1] if spec.kind == "text" else [])
        for name, _ in module.named_parameters(prefix, recurse=False)
    ]
