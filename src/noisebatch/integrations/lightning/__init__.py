"""Callbacks for anyone's LightningModule."""
