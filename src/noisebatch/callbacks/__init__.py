"""Measure, decide, log: for our LightningModule or for anyone's."""
