"""transformers' GPT-2 under a Lightning Trainer, with mixed precision."""

import difflib
import random
import sys

import lightning.pytorch as pl
import torch
import truth
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAccuracy
from transformers import GPT2Config, GPT2LMHeadModel

VOCABULARY, LENGTH, BATCH = 50_304, 512, 24
variant = sys.argv[1]


def similarity(rounds):
    """A score in plain Python, which takes about a millisecond for each round."""
    scores = []
    for _ in range(rounds):  # slow_python
        first, second = random.choices(range(40), k=150), random.choices(range(40), k=150)  # slow_python
        scores.append(difflib.SequenceMatcher(None, first, second).ratio())  # slow_python
    return sum(scores) / rounds


def labels_without_prompt(tokens):
    labels = torch.full_like(tokens, -100)
    for row in range(len(tokens)):  # labels_by_element
        for column in range(0, LENGTH, 4):  # labels_by_element
            if tokens[row, column] % 2 == 0:  # labels_by_element
                labels[row, column] = tokens[row, column]  # labels_by_element
    return labels


class LanguageModel(pl.LightningModule):
    def __init__(self):
        super().__init__()
        with torch.device("cuda"):
            self.model = GPT2LMHeadModel(GPT2Config(vocab_size=VOCABULARY, use_cache=False))
        self.accuracy = MulticlassAccuracy(VOCABULARY, average="micro")

    def training_step(self, tokens, batch_idx):
        labels = labels_without_prompt(tokens) if variant == "labels_by_element" else tokens
        output = self.model(tokens, labels=labels)
        self.log("loss", output.loss)
        if variant == "metric":
            self.log("accuracy", self.accuracy(output.logits[:, :-1].argmax(dim=-1), tokens[:, 1:]))
        if variant == "hidden_python":
            similarity(rounds=8)
        if variant == "slow_python":
            similarity(rounds=120)
        return output.loss

    def on_before_optimizer_step(self, optimizer):
        if variant == "gradient_norms":
            for name, weight in self.named_parameters():  # gradient_norms
                self.log(f"norm/{name}", weight.grad.norm().item())  # gradient_norms

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.trainer.should_stop = truth.step_done()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def main():
    loader = DataLoader(torch.randint(VOCABULARY, (20_000, LENGTH)), batch_size=BATCH, pin_memory=True)
    trainer = pl.Trainer(
        accelerator="cuda",
        devices=1,
        strategy="ddp" if variant == "ddp" else "auto",
        precision="bf16-mixed",
        max_epochs=1,
        gradient_clip_val=1.0,
        enable_checkpointing=False,
        logger=pl.loggers.CSVLogger("logs"),
    )
    trainer.fit(LanguageModel(), loader)


if __name__ == "__main__":
    main()
