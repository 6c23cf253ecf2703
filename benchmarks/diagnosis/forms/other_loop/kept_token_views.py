"""Each first-token embedding that a plain loop keeps is a view that holds its whole sequence in memory.

phase: memory
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(2000, 32)
        self.mix = nn.Conv1d(32, 256, 3, padding=1)
        self.head = nn.Linear(256, 9)

    def forward(self, tokens):
        hidden = self.mix(self.embed(tokens).mT).relu().mT
        return self.head(hidden), hidden


def main():
    torch.manual_seed(0)
    corpus = torch.randint(2000, (1280, 160))
    loader = DataLoader(TensorDataset(corpus, corpus % 9), batch_size=16, shuffle=True)
    model = Tagger()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    summaries = []
    for _ in range(3):
        for tokens, tags in loader:
            logits, hidden = model(tokens)
            summaries.append(hidden[:, 0].detach())  # the cause
            loss = nn.functional.cross_entropy(logits.mT, tags)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    drift = summaries[-1].mean(0) - summaries[0].mean(0)
    spread = torch.cat(summaries).std(0).mean()
    print(f"drift {drift.norm():.3f}, spread {spread:.3f}")


if __name__ == "__main__":
    main()
