"""Stock architectures at any width, with random weights, random examples and no dropout.

Each entry gives a `Job`: a model whose output is its mean loss, and a source of batches.
"""

from collections.abc import Callable
from typing import NamedTuple

import peft
import timm
import torch
import torchvision
import transformers as hf
from torch import nn
from torch.nn.functional import cross_entropy

CLASSES = 10


class Size(NamedTuple):
    width: int
    tokens: int
    vocabulary: int
    pixels: int


TINY, SMALL = Size(32, 8, 50, 32), Size(256, 64, 2000, 64)


class Job(NamedTuple):
    model: nn.Module
    draw: Callable[[int], dict]


class Loss(nn.Module):
    def __init__(self, network, compute=None):
        super().__init__()
        self.network, self.compute = network.train(), compute

    def forward(self, batch):
        if self.compute is None:
            return self.network(**batch).loss
        scores = self.compute(self.network, batch["inputs"])
        return cross_entropy(scores.flatten(0, -2), batch["labels"].flatten())


def text(size, per_token, key="input_ids"):
    def draw(count):
        ids = torch.randint(3, size.vocabulary, (count, size.tokens))
        return {key: ids, "labels": ids.clone() if per_token else torch.randint(2, (count,))}

    return draw


def padded(size):
    def draw(count):
        lengths = torch.randint(size.tokens // 2, size.tokens + 1, (count, 1))
        mask = (torch.arange(size.tokens) < lengths).long()
        return text(size, False)(count) | {"attention_mask": mask}

    return draw


def signals(*shape, key="inputs"):
    return lambda n: {key: torch.randn(n, *shape), "labels": torch.randint(2, (n,))}


def config(kind, size, **options):
    sizes = {"hidden_size": size.width, "intermediate_size": 4 * size.width}
    common = {"vocab_size": size.vocabulary, "num_hidden_layers": 2, "num_attention_heads": 4}
    made = kind(**(sizes | common | options))
    for name, value in made.to_dict().items():
        if isinstance(value, float) and ("drop" in name or "jitter" in name):
            setattr(made, name, 0.0)
    made.use_cache = False
    return made


def decoder(kind, size, **options):
    model = hf.AutoModelForCausalLM.from_config(config(kind, size, pad_token_id=0, **options))
    return Job(Loss(model), text(size, True))


def image_model(network, size):
    return Job(Loss(network, nn.Module.__call__), signals(3, size.pixels, size.pixels))


def bert(size):
    return Job(Loss(hf.BertForSequenceClassification(config(hf.BertConfig, size))), padded(size))


def gpt2(size):
    return decoder(hf.GPT2Config, size, n_positions=256, bos_token_id=1, eos_token_id=2)


def llama(size):
    return decoder(hf.LlamaConfig, size, num_key_value_heads=2)


def gemma(size):
    return decoder(hf.GemmaConfig, size, num_key_value_heads=1, head_dim=size.width // 4)


def mixtral(size):
    experts = {"num_local_experts": 4, "intermediate_size": 2 * size.width}
    return decoder(hf.MixtralConfig, size, num_key_value_heads=2, **experts)


def t5(size):
    widths = {"d_kv": size.width // 4, "d_ff": 4 * size.width, "num_decoder_layers": 2}
    settings = config(hf.T5Config, size, decoder_start_token_id=0, **widths)
    return Job(Loss(hf.T5ForConditionalGeneration(settings)), text(size, True))


def lora(size):
    settings = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    return Job(Loss(peft.get_peft_model(llama(size).model.network, settings)), text(size, True))


def wav2vec2(size):
    layers = {
        "conv_dim": [size.width // 2] * 3,
        "conv_stride": [5, 2, 2],
        "conv_kernel": [10, 3, 3],
    }
    settings = config(
        hf.Wav2Vec2Config, size, num_conv_pos_embeddings=16, mask_time_prob=0.0, **layers
    )
    model = hf.Wav2Vec2ForSequenceClassification(settings)
    return Job(Loss(model), signals(20 * size.tokens + 20, key="input_values"))


def whisper(size):
    sides = {"layers": 2, "attention_heads": 4, "ffn_dim": 4 * size.width}
    options = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sides.items()}
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0)
    options |= tokens | {"decoder_start_token_id": 1, "max_source_positions": size.tokens}
    model = hf.WhisperForConditionalGeneration(config(hf.WhisperConfig, size, **options))
    sound = signals(80, 2 * size.tokens, key="input_features")
    return Job(Loss(model), lambda n: sound(n) | {"labels": text(size, True)(n)["labels"]})


def vit(size):
    shape = {"img_size": size.pixels, "patch_size": 8, "embed_dim": size.width, "num_heads": 4}
    options = {"depth": 2, "num_classes": CLASSES, "init_values": 0.1}
    return image_model(timm.create_model("vit_tiny_patch16_224", **shape, **options), size)


def convnext(size):
    widths = [size.width // 4, size.width // 2, size.width, size.width]
    options = {"dims": widths, "depths": (1, 1, 2, 1), "num_classes": CLASSES, "ls_init_value": 0.1}
    return image_model(timm.create_model("convnext_tiny", **options), size)


def mixer(size):
    options = {"img_size": size.pixels, "patch_size": 8, "embed_dim": size.width, "num_blocks": 2}
    return image_model(timm.models.MlpMixer(num_classes=CLASSES, **options), size)


def swin(size):
    network = torchvision.models.SwinTransformer(
        [4, 4],
        size.width // 4,
        [2, 2],
        [2, 4],
        [4, 4],
        stochastic_depth_prob=0,
        num_classes=CLASSES,
    )
    return image_model(network, size)


def squeezenet(size):
    return image_model(torchvision.models.squeezenet1_1(num_classes=CLASSES, dropout=0), size)


def from_tokens(size, body, compute):
    parts = {
        "table": nn.Embedding(size.vocabulary, size.width),
        "body": body,
        "head": nn.Linear(size.width, size.vocabulary),
    }
    model = Loss(nn.ModuleDict(parts), lambda m, ids: m.head(compute(m.body, m.table(ids))))
    return Job(model, text(size, True, "inputs"))


def transformer(size):
    body = nn.Transformer(size.width, 4, 1, 1, 4 * size.width, dropout=0, batch_first=True)
    return from_tokens(size, body, lambda body, rows: body(rows, rows))


def lstm(size):
    body = nn.LSTM(size.width, size.width, 2, batch_first=True)
    return from_tokens(size, body, lambda body, rows: body(rows)[0])


def gru(size):
    body = nn.GRU(size.width, size.width // 2, batch_first=True, bidirectional=True)
    return from_tokens(size, body, lambda body, rows: body(rows)[0])


def deberta(size):
    relative = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8}
    settings = config(hf.DebertaV2Config, size, pooler_hidden_size=size.width, **relative)
    settings.pooler_dropout = 0
    return Job(Loss(hf.DebertaV2ForSequenceClassification(settings)), padded(size))


def qwen_moe(size):
    widths = dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], size.width)
    experts = {"num_experts": 6, "num_experts_per_tok": 2, **widths}
    return decoder(hf.Qwen2MoeConfig, size, num_key_value_heads=2, **experts)


def mamba(size):
    return decoder(hf.MambaConfig, size, state_size=8)


def beit(size):
    shape = {"img_size": size.pixels, "patch_size": 8, "embed_dim": size.width, "num_heads": 4}
    network = timm.create_model("beit_base_patch16_224", depth=2, num_classes=CLASSES, **shape)
    return image_model(network, size)


ZOO = {
    make.__name__: make
    for make in (
        *(bert, gpt2, llama, gemma, mixtral, t5, lora, wav2vec2, whisper),
        *(vit, convnext, mixer, swin, squeezenet, transformer, lstm, gru),
        *(deberta, qwen_moe, mamba, beit),
    )
}
