"""Graph classification with PyTorch Geometric's GCN, in the plain loop of its tutorial.

As in the tutorial, a second pass over the training set after each epoch finds the training accuracy, which the
training batches could have given.
"""

import torch
import truth
from torch_geometric import seed_everything
from torch_geometric.datasets import FakeDataset
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCN, global_mean_pool


class Classifier(torch.nn.Module):
    def __init__(self, features, classes):
        super().__init__()
        self.encoder = GCN(features, hidden_channels=64, num_layers=3)
        self.head = torch.nn.Linear(64, classes)

    def forward(self, graphs):
        return self.head(global_mean_pool(self.encoder(graphs.x, graphs.edge_index), graphs.batch))


def train(loader):
    model.train()
    correct = 0
    for graphs in loader:
        truth.count_step(graphs.num_graphs)
        optimizer.zero_grad()
        logits = model(graphs)
        torch.nn.functional.cross_entropy(logits, graphs.y).backward()
        optimizer.step()
        if truth.remedy("running_accuracy"):
            correct += int((logits.argmax(1) == graphs.y).sum())
    return correct / len(train_set)


@torch.no_grad()
def test(loader):
    model.eval()
    hits = [model(graphs).argmax(1) == graphs.y for graphs in loader]
    return torch.cat(hits).float().mean().item()


seed_everything(0)
dataset = FakeDataset(num_graphs=1200, avg_num_nodes=30, avg_degree=3, num_channels=16, num_classes=2, task="graph")
train_set, test_set = dataset[:960], dataset[960:]
options = {"num_workers": 2, "persistent_workers": True} if truth.remedy("workers") else {}
train_loader = DataLoader(train_set, batch_size=64, shuffle=True, **options)
test_loader = DataLoader(test_set, batch_size=64)
model = Classifier(dataset.num_features, dataset.num_classes)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

with truth.part("other"):
    if truth.remedy("cache_batches"):
        train_loader = torch.utils.data.DataLoader(list(train_loader), batch_size=None, shuffle=True)
    for epoch in range(12):
        with truth.part("gradient"):
            train_accuracy = train(train_loader)
        with truth.part("validation"):
            if not truth.remedy("running_accuracy"):
                train_accuracy = test(train_loader)
            test_accuracy = test(test_loader)
        print(f"epoch {epoch}: train {train_accuracy:.3f}, test {test_accuracy:.3f}")
truth.finish(model)
