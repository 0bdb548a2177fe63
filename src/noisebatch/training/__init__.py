"""The application: its LightningModule, run folders and resume."""
