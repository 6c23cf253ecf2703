"""LitGPT's `finetune_full` command, on a small random checkpoint and a JSON file of instructions.

Its default micro-batch is one text, so each update of 16 texts takes 16 small passes, though memory is to spare. Its
loaders start four workers anew for each epoch.
"""

import functools
import json
import sys
from pathlib import Path

import corpus
import torch
import truth
from litgpt import GPT, Config
from litgpt.__main__ import main
from litgpt.data import json_data
from litgpt.finetune import full
from litgpt.utils import save_config


def write_inputs():
    base = Path("base")
    corpus.tokenizer().save_pretrained(base)
    config = Config(name="small", block_size=256, padded_vocab_size=2000, n_layer=2, n_head=4, n_embd=128)
    save_config(config, base)
    torch.save(GPT(config).state_dict(), base / "lit_model.pth")
    instructions = corpus.texts(125, median_words=12, spread=0.3)
    outputs = corpus.texts(125, median_words=32, spread=0.3, seed=1)
    rows = [{"instruction": one, "output": other} for one, other in zip(instructions, outputs, strict=True)]
    Path("data.json").write_text(json.dumps(rows))
    return config


def count_batch(logits, targets, **options):
    if logits.requires_grad:
        truth.count_step(len(targets))
    return cross_entropy(logits, targets, **options)


if __name__ == "__main__":
    torch.manual_seed(0)
    model = GPT(write_inputs())
    command = "litgpt finetune_full base --data JSON --data.json_path data.json --data.val_split_fraction 0.1"
    command += " --train.epochs 3 --train.lr_warmup_steps 5 --out_dir out"
    if truth.remedy("larger_micro_batch"):
        command += " --train.micro_batch_size 8"
    if truth.remedy("fp32"):
        command += " --precision 32-true"
    if truth.remedy("persistent_workers"):
        json_data.DataLoader = functools.partial(json_data.DataLoader, persistent_workers=True)

    cross_entropy, full.chunked_cross_entropy = full.chunked_cross_entropy, count_batch
    truth.time_calls(full, "fit", "gradient")
    truth.time_calls(full, "get_longest_seq_length", "other")
    truth.time_calls(full, "validate", "validation")
    sys.argv = command.split()
    main()
    model.load_state_dict(torch.load("out/final/lit_model.pth")["model"])
    truth.finish(model)
