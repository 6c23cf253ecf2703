"""PyTorch Geometric's GraphSAGE under `torch.compile`, classifying the nodes of batches of graphs in a plain loop.

The batches differ in size, so the model is compiled for the first batch's shapes and then again for any shape.
"""

import torch
import truth
from torch_geometric import seed_everything
from torch_geometric.datasets import FakeDataset
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GraphSAGE

seed_everything(0)
dataset = FakeDataset(num_graphs=320, avg_num_nodes=100, avg_degree=5, num_channels=32, task="node")
loader = DataLoader(dataset, batch_size=16, shuffle=True)
model = GraphSAGE(dataset.num_features, hidden_channels=128, num_layers=2, out_channels=dataset.num_classes)
model = torch.compile(model, dynamic=True if truth.remedy("dynamic_shapes") else None)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

with truth.part("gradient"):
    for epoch in range(20):
        for graphs in loader:
            truth.count_step(graphs.num_graphs)
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(graphs.x, graphs.edge_index), graphs.y)
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")
truth.finish(model)
