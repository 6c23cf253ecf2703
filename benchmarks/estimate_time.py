"""The time and memory that estimating Llama 2 7B takes, advice included. The targets are 20 s and 1.5 GB.

python benchmarks/estimate_time.py
"""

import resource
import sys
import time

import peft  # noqa: F401 - imports are not part of the time
import torch
import transformers
from estimate_published import LLAMA_2_7B, from_shape

from lightning_prof.estimator.api import estimate
from lightning_prof.estimator.huggingface.model import _FineTune

Llama = transformers.LlamaForCausalLM


def from_python():
    with torch.device("meta"):
        model = Llama(transformers.LlamaConfig(use_cache=False))
    ids = torch.zeros(4, 2048, dtype=torch.long)
    return estimate(_FineTune(model, "adamw"), {"input_ids": ids, "labels": ids}, gpu="RTX 4090")


CASES = {
    "LoRA, `batch_size: auto`, on an A100": lambda: from_shape(LLAMA_2_7B, "a100", seq_len=2048, lora={"r": 16}),
    "full fine-tune in fp32, too large for an RTX 4090": lambda: from_shape(
        LLAMA_2_7B, "RTX 4090", seq_len=2048, batch_size=4, precision="32-true"
    ),
    "the same as a LightningModule, from Python": from_python,
}

if __name__ == "__main__":
    print("| Llama 2 7B | changes estimated | seconds | process's peak so far (GB) |\n|---|--:|--:|--:|")
    for name, run in CASES.items():
        start = time.perf_counter()
        result = run()
        seconds = time.perf_counter() - start
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(f"| {name} | {len(result.remedies)} | {seconds:.1f} | {peak_bytes / 1e9:.2f} |", flush=True)
