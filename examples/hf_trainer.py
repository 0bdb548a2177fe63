"""Watch the noise in Hugging Face's Trainer, as a tiny GPT-2 learns to count."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from noisebatch.hf import NoiseMonitor  # or AdaptiveBatch, to set the batch too

torch.manual_seed(0)
counts = (torch.randint(50, (480, 1)) + torch.arange(12)) % 50
rows = [{"input_ids": ids, "labels": ids} for ids in counts]
model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2))

arguments = TrainingArguments("outputs/gpt2", learning_rate=1e-3, logging_steps=20, max_steps=60)
trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[monitor := NoiseMonitor()])
trainer.train()
print(f"noise scale {monitor.noise_scale:.0f}")
