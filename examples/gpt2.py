"""Watch a Hugging Face GPT-2: tied weights, dict batches, padding, and a loss inside the model.

Needs `pip install transformers`. The model is built from a tiny config, so nothing is downloaded.
"""

import lightning as L
import torch
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

import noisebatch


class LanguageModel(L.LightningModule):
    def __init__(self, dropout=0.1):
        super().__init__()
        config = GPT2Config(vocab_size=50, n_positions=16, n_embd=32, n_layer=2, n_head=2)
        config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = dropout
        self.model = GPT2LMHeadModel(config)

    def training_step(self, batch, batch_idx):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def counting():
    """A run of consecutive numbers, of any length, padded to 16."""
    ids = (torch.randint(50, ()) + torch.arange(16)) % 50
    real = torch.arange(16) < torch.randint(4, 17, ())
    return {
        "input_ids": ids * real,
        "attention_mask": real.long(),
        "labels": ids.masked_fill(~real, -100),
    }


if __name__ == "__main__":
    L.seed_everything(0)
    monitor = noisebatch.NoiseMonitor(micro_batch=8)
    trainer = L.Trainer(max_epochs=2, callbacks=[monitor], log_every_n_steps=5)
    trainer.fit(LanguageModel(), DataLoader([counting() for _ in range(512)], batch_size=32))
    print(f"SNR {monitor.reading.snr:.2f}, noise scale {monitor.noise_scale:.0f}")
