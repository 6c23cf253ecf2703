"""A callback's forward hook keeps first-token embeddings in a dict, as views that hold their whole sequences.

phase: memory
"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class TrackDrift(L.Callback):
    def __init__(self):
        self.summaries = {}

    def on_train_start(self, trainer, pl_module):
        def remember(layer, inputs):
            self.summaries[trainer.global_step] = inputs[0].detach().select(1, 0)  # the cause

        pl_module.head.register_forward_pre_hook(remember)

    def on_train_end(self, trainer, pl_module):
        summaries = list(self.summaries.values())
        drift = summaries[-1].mean(0) - summaries[0].mean(0)
        spread = torch.cat(summaries).std(0).mean()
        print(f"drift {drift.norm():.3f}, spread {spread:.3f}")


class Tagger(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(2000, 32)
        self.mix = nn.Conv1d(32, 256, 3, padding=1)
        self.head = nn.Linear(256, 9)

    def training_step(self, batch, batch_idx):
        tokens, tags = batch
        hidden = self.mix(self.embed(tokens).mT).relu().mT
        return nn.functional.cross_entropy(self.head(hidden).mT, tags)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


if __name__ == "__main__":
    L.seed_everything(0)
    tokens = torch.randint(2000, (1280, 160))
    loader = DataLoader(TensorDataset(tokens, tokens % 9), batch_size=16, shuffle=True)
    trainer = L.Trainer(max_epochs=3, callbacks=[TrackDrift()], logger=False, enable_checkpointing=False)
    trainer.fit(Tagger(), loader)
