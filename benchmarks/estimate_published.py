"""The estimate against figures that others measured on real GPUs. Needs the `hf` extra, and no network.

python benchmarks/estimate_published.py [ROW ...]

Sources, all on GitHub:
  litgpt     Lightning-AI/litgpt, tutorials/resource-tables.md: A100 40 GB, peak allocated
  Raschka    rasbt/LLMs-from-scratch, ch05/10_llm-training-speed/README.md: A100, memory reserved
  torchtune  pytorch/torchtune, README.md, "Optimization flags": A100, peak active
  fitcheck   Anassbzdd/fitcheck, data/measurements/: T4, peak allocated, with transformers, peft and bitsandbytes
  litgpt 2024  Lightning-AI/litgpt, config_hub/finetune/README.md: A10G, peak allocated
"""

import json
import math
import sys
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn import functional as F

from lightning_prof.estimator.api import estimate, estimate_hf
from lightning_prof.estimator.huggingface.model import _FineTune
from lightning_prof.estimator.sizing.memory import CONTEXT_BYTES

GB, GIB, MIB = 1e9, 2**30, 2**20
TOLERANCE = 0.06


def shape(kind, vocabulary, width, inner, layers, heads, **more):
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "intermediate_size": inner}
    return {"model_type": kind, **sizes, "num_hidden_layers": layers, "num_attention_heads": heads, **more}


# litgpt calls torch's GELU kernel. transformers' gelu_new is the same function in several steps, each of them kept.
PHI_1_5 = shape("phi", 51200, 2048, 8192, 24, 32, partial_rotary_factor=0.5, hidden_act="gelu_pytorch_tanh")
PHI_1_5_AS_ON_THE_HUB = {**PHI_1_5, "hidden_act": "gelu_new"}
STABLELM_3B = shape("gpt_neox", 50688, 4096, 16384, 16, 32, rotary_pct=0.25, max_position_embeddings=4096)
LLAMA_2_7B = shape("llama", 32000, 4096, 11008, 32, 32, max_position_embeddings=4096)
LLAMA_2_13B = shape("llama", 32000, 5120, 13824, 40, 40, max_position_embeddings=4096)
LLAMA_3_2_3B = shape("llama", 128256, 3072, 8192, 28, 24, num_key_value_heads=8, tie_word_embeddings=True)
TINYLLAMA = shape("llama", 32000, 2048, 5632, 22, 32, num_key_value_heads=4)
SMOLLM2 = shape("llama", 49152, 2048, 8192, 24, 32, tie_word_embeddings=True)
DEEPSEEK_CODER = shape("llama", 32256, 2048, 5504, 24, 16)
MISTRAL_7B = shape("mistral", 32768, 4096, 14336, 32, 32, num_key_value_heads=8, sliding_window=None)
QWEN_1_5B = shape("qwen2", 151936, 1536, 8960, 28, 12, num_key_value_heads=2, tie_word_embeddings=True)
QWEN_7B = shape("qwen2", 152064, 3584, 18944, 28, 28, num_key_value_heads=4)


def from_shape(config, gpu, **settings):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return estimate_hf({"model": folder, "precision": "bf16-true", **settings}, gpu)


def litgpt(config, batch_size, seq_len, quantization="none", old_bitsandbytes=False):
    targets = ["query_key_value"] if config is STABLELM_3B else ["q_proj", "v_proj"]
    lora = {"r": 8, "dropout": 0.05, "target_modules": targets}
    # Version 0.41.1, which litgpt measured, keeps the input of a 4-bit layer as later ones do for 8-bit only.
    keep_inputs = mock.patch("lightning_prof.estimator.tracing.layers._KEEP_INPUTS", (4, 8))
    with keep_inputs if old_bitsandbytes else nullcontext():
        sizes = {"batch_size": batch_size, "seq_len": seq_len}
        return from_shape(config, "a100_40gb", lora=lora, quantization=quantization, **sizes)


def litgpt_2024(quantization):
    lora = {"r": 32, "dropout": 0.05, "target_modules": ["q_proj", "v_proj"]}
    sizes = {"batch_size": 2, "seq_len": 512, "accumulate_grad_batches": 4}
    return from_shape(LLAMA_2_7B, "a10", lora=lora, quantization=quantization, **sizes)


def fitcheck(config, rank, batch_size, seq_len):
    """peft's prepare_model_for_kbit_training leaves all but the 4-bit layers in fp32, and there is no autocast."""
    lora = {"r": rank, "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
    settings = {"precision": "32-true", "quantization": "4bit", "gradient_checkpointing": True}

    def step(module, batch):  # theirs holds the model's output, logits and all, until the update is over
        outputs = module.model(**batch)
        return {"loss": outputs.loss, "logits": outputs.logits.detach()}

    def is_grouped(*_):  # theirs repeats grouped keys and values, so that the memory-efficient kernel takes them
        return False

    repeated = mock.patch("transformers.integrations.sdpa_attention.use_gqa_in_sdpa", is_grouped)
    with repeated, mock.patch.object(_FineTune, "training_step", step):
        return from_shape(config, "t4", lora=lora, batch_size=batch_size, seq_len=seq_len, **settings)


class SpelledOutNorm(nn.LayerNorm):
    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        return self.weight * (centred / (x.var(-1, keepdim=True, correction=0) + self.eps).sqrt()) + self.bias


class SpelledOutGelu(nn.Module):
    def forward(self, x):
        return x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())


class Block(nn.Module):
    """GPT-2 small's, with its norm, GELU and attention either spelled out in small operators or as torch's kernels."""

    def __init__(self, native, fused_attention):
        super().__init__()
        norm, gelu = (nn.LayerNorm, partial(nn.GELU, "tanh")) if native else (SpelledOutNorm, SpelledOutGelu)
        self.norm, self.mix, self.dropout = norm(768), nn.Linear(768, 768), nn.Dropout(0.1)
        self.projections = nn.ModuleList(nn.Linear(768, 768, bias=False) for _ in "qkv")
        self.mlp = nn.Sequential(norm(768), nn.Linear(768, 3072), gelu(), nn.Linear(3072, 768), nn.Dropout(0.1))
        self.fused_attention = fused_attention

    def attend(self, x):
        query, key, value = (layer(x).unflatten(-1, (12, 64)).transpose(1, 2) for layer in self.projections)
        if self.fused_attention:
            return F.scaled_dot_product_attention(query, key, value, dropout_p=0.1, is_causal=True)
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        return self.dropout(((query @ key.mT).masked_fill_(future, -math.inf) / 8).softmax(-1)) @ value

    def forward(self, x):
        x = x + self.dropout(self.mix(self.attend(self.norm(x)).transpose(1, 2).flatten(2)))
        return x + self.mlp(x)


class Gpt(LightningModule):
    def __init__(self, native, fused_attention, fused_optimizer):
        super().__init__()
        self.words, self.places = nn.Embedding(50257, 768), nn.Embedding(1024, 768)
        blocks = [Block(native, fused_attention) for _ in range(12)]
        norm = (nn.LayerNorm if native else SpelledOutNorm)(768)
        self.body = nn.Sequential(nn.Dropout(0.1), *blocks, norm, nn.Linear(768, 50257, bias=False))
        self.fused_optimizer = fused_optimizer

    def training_step(self, ids):
        return F.cross_entropy(self.body(self.words(ids) + self.places.weight).flatten(0, 1), ids.flatten())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=self.fused_optimizer or None)


def raschka(precision, native=False, fused_attention=False, tf32=False):
    with torch.device("meta"):
        module = Gpt(native, fused_attention, fused_optimizer=precision != "32-true")
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    try:
        return estimate(module, torch.zeros(8, 1024, dtype=torch.long), gpu="a100", precision=precision)
    finally:
        torch.set_float32_matmul_precision(before)


class Row(NamedTuple):
    run: Callable
    memory_bytes: float
    tokens_per_s: float | None = None
    reserved: bool = False  # the figure includes the allocator's slack


ROWS = {
    "litgpt: phi-1.5, LoRA, 1×1044": Row(partial(litgpt, PHI_1_5, 1, 1044), 4.82 * GB),
    "litgpt: phi-1.5, LoRA, 2×1044": Row(partial(litgpt, PHI_1_5, 2, 1044), 6.76 * GB),
    "litgpt: phi-1.5, LoRA, 4×1044": Row(partial(litgpt, PHI_1_5, 4, 1044), 10.68 * GB),
    "litgpt: phi-1.5, 1×1044, traced with gelu_new": Row(partial(litgpt, PHI_1_5_AS_ON_THE_HUB, 1, 1044), 4.82 * GB),
    "litgpt: StableLM 3B, LoRA, 1×1034": Row(partial(litgpt, STABLELM_3B, 1, 1034), 9.69 * GB),
    "litgpt: StableLM 3B, LoRA, 4×1034": Row(partial(litgpt, STABLELM_3B, 4, 1034), 16.92 * GB),
    "litgpt: Llama 2 7B, LoRA, 1×1304": Row(partial(litgpt, LLAMA_2_7B, 1, 1304), 21.30 * GB),
    "litgpt: Llama 2 7B, LoRA, 2×1304": Row(partial(litgpt, LLAMA_2_7B, 2, 1304), 29.07 * GB),
    "litgpt: Llama 2 13B, LoRA, 1×1304": Row(partial(litgpt, LLAMA_2_13B, 1, 1304), 38.12 * GB),
    "litgpt: Llama 2 7B, nf4": Row(partial(litgpt, LLAMA_2_7B, 1, 1304, "4bit"), 14.14 * GB),
    "litgpt: Llama 2 7B, nf4, inputs kept": Row(partial(litgpt, LLAMA_2_7B, 1, 1304, "4bit", True), 14.14 * GB),
    "litgpt: Llama 2 13B, nf4, inputs kept": Row(partial(litgpt, LLAMA_2_13B, 1, 1304, "4bit", True), 23.14 * GB),
    "Raschka: fp32": Row(partial(raschka, "32-true"), 26.2617 * GIB, 12525, True),
    "Raschka: tf32": Row(partial(raschka, "32-true", tf32=True), 26.2422 * GIB, 27648, True),
    "Raschka: bf16": Row(partial(raschka, "bf16-true"), 13.7871 * GIB, 45486, True),
    "Raschka: bf16, torch's norm and GELU": Row(partial(raschka, "bf16-true", True), 11.5645 * GIB, 55256, True),
    "Raschka: bf16, fused attention": Row(partial(raschka, "bf16-true", True, True), 5.9004 * GIB, 91901, True),
    "torchtune: Llama 3.2 3B, full, 2×4096": Row(
        partial(from_shape, LLAMA_3_2_3B, "a100", batch_size=2, seq_len=4096, optimizer="adamw_fused"), 60 * GIB, 7075
    ),
    "litgpt 2024: Llama 2 7B, LoRA, 2×512": Row(partial(litgpt_2024, "none"), 19.77 * GB),
    "litgpt 2024: Llama 2 7B, nf4, 2×512": Row(partial(litgpt_2024, "4bit"), 13.68 * GB),
    "fitcheck: TinyLlama, nf4, 2×512": Row(partial(fitcheck, TINYLLAMA, 32, 2, 512), 1847 * MIB),
    "fitcheck: TinyLlama, nf4, 2×2048": Row(partial(fitcheck, TINYLLAMA, 32, 2, 2048), 3897 * MIB),
    "fitcheck: SmolLM2 1.7B, nf4, 4×1024": Row(partial(fitcheck, SMOLLM2, 32, 4, 1024), 5281 * MIB),
    "fitcheck: DeepSeek Coder 1.3B, nf4, 1×1024": Row(partial(fitcheck, DEEPSEEK_CODER, 16, 1, 1024), 1972 * MIB),
    "fitcheck: Qwen2.5 1.5B, nf4, 1×1024": Row(partial(fitcheck, QWEN_1_5B, 16, 1, 1024), 4235 * MIB),
    "fitcheck: Qwen2.5 7B, nf4, 1×1024": Row(partial(fitcheck, QWEN_7B, 16, 1, 1024), 10586 * MIB),
    "fitcheck: Mistral 7B, nf4, 1×1024": Row(partial(fitcheck, MISTRAL_7B, 16, 1, 1024), 6056 * MIB),
}


def main(names):
    print("| row | published (GB) | `peak_bytes` (GB) | error | range (GB) | with fragmentation | tokens/s | speed |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for name in names:
        row = ROWS[name]
        result = row.run()
        error = result.peak_bytes / row.memory_bytes - 1
        cells = [name, f"{row.memory_bytes / GB:.2f}", f"{result.peak_bytes / GB:.2f}"]
        cells.append(f"{error:+.1%}" + (" (miss)" if abs(error) > TOLERANCE else ""))
        low, high = result.peak_range_bytes
        cells.append(f"{low / GB:.1f} to {high / GB:.1f}" + ("" if low <= row.memory_bytes <= high else " (miss)"))
        reserved = result.peak_bytes + result.allowance_bytes - CONTEXT_BYTES
        cells.append(f"{reserved / row.memory_bytes - 1:+.1%}" if row.reserved else "")
        if row.tokens_per_s:
            low, high = result.tokens_per_s
            miss = "" if low <= row.tokens_per_s <= high else " (miss)"
            cells += [f"{row.tokens_per_s:,}", f"{low:,.0f} to {high:,.0f}{miss}"]
        else:
            cells += ["", ""]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main([name for name in ROWS if not sys.argv[1:] or any(word in name for word in sys.argv[1:])])
