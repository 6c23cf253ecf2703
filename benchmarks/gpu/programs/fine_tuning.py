"""A small Llama under transformers' own Trainer."""

import sys

import torch
import truth
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

VOCABULARY, LENGTH = 32_000, 1024
variant = sys.argv[1]


class Stop(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop = truth.step_done()


def main():
    config = LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=1024, intermediate_size=2816, num_hidden_layers=12, num_attention_heads=16
    )
    with torch.device("cuda"):
        model = LlamaForCausalLM(config)
    examples = [{"input_ids": row, "labels": row} for row in torch.randint(VOCABULARY, (4000, LENGTH))]
    arguments = TrainingArguments(
        "output",
        per_device_train_batch_size=1 if variant == "small_batch" else 16,
        bf16=True,
        tf32=True,
        save_strategy="no",
        report_to="none",
    )
    Trainer(model, arguments, train_dataset=examples, callbacks=[Stop()]).train()


if __name__ == "__main__":
    main()
