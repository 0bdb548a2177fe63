"""The README's figure, from its sweep."""

import tempfile
from pathlib import Path

from harness.application import run

from noisebatch.reporting import draw_figure, load_configurations

with tempfile.TemporaryDirectory() as sweep:
    for C in (4, 16, 100):
        summary = run(f"controller.C={C}", "evaluation.times=30", folder=Path(sweep) / str(C))
        print(
            C, {key: summary[key] for key in ("mean_batch_size", "test_accuracy", "val_accuracy")}
        )
    figure = draw_figure(
        load_configurations([sweep]), [("batch_size", "step"), ("val_accuracy", "samples")]
    )
    figure.savefig(Path(__file__).parents[1] / "docs/figures/sweep.png", dpi=90)
