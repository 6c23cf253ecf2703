"""A deep, narrow perceptron whose data lies on the GPU. One variant captures the whole step in a CUDA graph."""

import sys

import torch
import truth
from torch import nn

WIDTH, ROWS, LAYERS = 512, 4096, 40
variant = sys.argv[1]


def train_step(model, optimizer, inputs):
    optimizer.zero_grad()
    loss = (model(inputs) - inputs).square().mean()
    loss.backward()
    optimizer.step()


def captured_step(model, optimizer, inputs):
    side_stream = torch.cuda.Stream()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        for _ in range(3):
            train_step(model, optimizer, inputs)
    torch.cuda.current_stream().wait_stream(side_stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        train_step(model, optimizer, inputs)
    return graph


def main():
    torch.set_float32_matmul_precision("high")
    layers = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU()) for _ in range(LAYERS)]
    model = nn.Sequential(*layers).cuda()
    optimizer = torch.optim.Adam(model.parameters(), capturable=variant == "cuda_graph")
    data = torch.randn(100_000, WIDTH, device="cuda")
    inputs = data[:ROWS].clone()
    graph = captured_step(model, optimizer, inputs) if variant == "cuda_graph" else None
    while not truth.step_done():
        inputs.copy_(data[torch.randint(len(data), (ROWS,), device="cuda")])
        if graph is None:
            train_step(model, optimizer, inputs)
        else:
            graph.replay()


if __name__ == "__main__":
    main()
