"""Predictions as CSV, written a batch at a time."""

from collections.abc import Sequence
from typing import IO

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from noisebatch.errors import InputError
from noisebatch.formats.files import transient_bar
from noisebatch.formats.tables.writing import defused, text_kept
from noisebatch.prediction.files import Named
from noisebatch.prediction.model import TrainedModel
from noisebatch.tensors.partition import Partition


def write_predictions(model: TrainedModel, inputs: Sequence[Named], file: IO[bytes]) -> int:
    """Returns how many rows it wrote."""
    headings = list(dict.fromkeys(name for each in inputs for name in each.names))
    total, written = sum(each.examples.size for each in inputs), 0
    with transient_bar("Predicting", total=total, unit="", unit_scale=total > 9999) as bar:
        for names, examples, positions in inputs:
            names = text_kept(names.reindex(columns=headings))
            parts = Partition(examples.size, examples.batch)
            for rows, outputs in zip(parts, model.outputs_by_batch(examples), strict=True):
                if positions is not None:
                    outputs = outputs[torch.arange(len(outputs)), positions[rows]]
                own = names.iloc[rows].reset_index(drop=True)
                frame = pd.concat([own, _predictions(model, outputs)], axis=1)
                header = not written and defused(frame.columns.to_series()).tolist()
                # Python's csv quotes a lone carriage return only if lines end in one.
                text = frame.to_csv(header=header, index=False, lineterminator="\r\n")
                file.write(text.encode(errors="backslashreplace"))
                written += len(frame)
                if not file.isatty():  # the bar would be drawn among the rows
                    bar.update(len(frame))
    return written


def _predictions(model: TrainedModel, outputs: object) -> pd.DataFrame:
    if not isinstance(outputs, Tensor) or (model.classes and outputs.ndim > 2):
        raise InputError("the model's outputs do not fit in rows; use noisebatch.load_model")
    if model.classes is None:
        values = outputs.reshape(len(outputs), -1).cpu().numpy()
        frame = pd.DataFrame(values).add_prefix("prediction_")
        return frame.set_axis(["prediction"], axis=1) if values.shape[1] == 1 else frame
    chances = model.probabilities(outputs)
    frame = pd.DataFrame(chances.astype(np.float32), columns=[f"p({c})" for c in model.classes])
    frame.insert(0, "prediction", defused(pd.Series(model.classes)).to_numpy()[chances.argmax(1)])
    return frame
