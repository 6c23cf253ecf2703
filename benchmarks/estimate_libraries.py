"""The estimate for `gpu="cpu"` against the CPU allocator's real peak, on models from other libraries.

pip install torchvision timm pytorch-forecasting torch_geometric transformers
python -m benchmarks.estimate_libraries [WORD ...]
"""

import logging
import sys
import warnings
from functools import cache, partial

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn import functional as F

from benchmarks.estimate_cpu import Classifier, measured_peak, momentum
from lightning_prof.estimator.api import estimate

TOLERANCE = 0.05


class Task(LightningModule):
    def __init__(self, network, loss):
        super().__init__()
        self.network, self.loss = network, loss

    def training_step(self, batch):
        return self.loss(self.network, batch)

    def configure_optimizers(self):
        return momentum([parameter for parameter in self.parameters() if parameter.requires_grad], lr=1e-5)


def detector(name, **options):
    from torchvision.models import get_model

    network = get_model(name, weights_backbone=None, num_classes=5, **options)
    return Task(network, lambda network, batch: sum(network(*batch).values()))


def scenes(count=2):
    boxes = torch.tensor([[20.0, 30, 120, 160], [100, 80, 220, 200], [10, 10, 60, 50]])
    masks = torch.ones(3, 256, 256, dtype=torch.uint8)
    targets = [
        {"boxes": boxes.clone(), "labels": torch.tensor([1, 2, 3]), "masks": masks.clone()} for _ in range(count)
    ]
    return [torch.rand(3, 256, 256) for _ in range(count)], targets


def from_timm(name):
    import timm

    return Classifier(timm.create_model(name, num_classes=10))


def photos():
    return torch.randn(8, 3, 224, 224), torch.randint(10, (8,))


@cache
def series():
    import pandas as pd
    from pytorch_forecasting import TimeSeriesDataSet

    table = pd.DataFrame({"time": list(range(200)) * 8, "shop": [str(row // 200) for row in range(1600)]})
    table["sales"] = torch.rand(1600).numpy() + 1
    columns = {"static_categoricals": ["shop"], "time_varying_unknown_reals": ["sales"]}
    lengths = {"min_encoder_length": 24, "max_encoder_length": 48, "max_prediction_length": 12}
    return TimeSeriesDataSet(table, "time", "sales", ["shop"], time_varying_known_reals=["time"], **columns, **lengths)


def forecaster(name):
    import pytorch_forecasting

    return getattr(pytorch_forecasting, name).from_dataset(series(), hidden_size=64)


def windows():
    return next(iter(series().to_dataloader(batch_size=128)))


def graph_network(pools):
    from torch_geometric import nn as gnn

    def loss(layers, graphs):
        nodes, edges, owners = layers[0](graphs.x, graphs.edge_index).relu(), graphs.edge_index, graphs.batch
        if pools:
            nodes, edges, _, owners, *_ = layers[1](nodes, edges, batch=owners)
        return F.cross_entropy(gnn.global_mean_pool(layers[2](nodes, edges), owners), graphs.y)

    return Task(nn.ModuleList([gnn.GATConv(32, 64, heads=4), gnn.TopKPooling(256), gnn.GCNConv(256, 128)]), loss)


def graphs():
    from torch_geometric.data import Batch, Data

    make = partial(Data, y=torch.tensor([1]))
    return Batch.from_data_list([make(torch.randn(200, 32), torch.randint(200, (2, 1600))) for _ in range(32)])


def from_transformers(name, **options):
    import transformers

    kind = getattr(transformers, name)
    return Task(kind(kind.config_class(**options)), lambda network, batch: network(**batch).loss)


def speech():
    return {"input_values": torch.randn(4, 32000), "labels": torch.randint(1, 32, (4, 20))}


def spectrograms():
    return {"input_features": torch.randn(2, 80, 3000), "labels": torch.randint(1000, (2, 32))}


def objects():
    labels = [{"class_labels": torch.tensor([0, 1]), "boxes": torch.rand(2, 4) / 4 + 0.3} for _ in range(2)]
    return {"pixel_values": torch.randn(2, 3, 256, 256), "labels": labels}


SMALL = {"min_size": 256, "max_size": 256}
NARROW = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 1024}
CASES = {
    "torchvision: Faster R-CNN": (partial(detector, "fasterrcnn_mobilenet_v3_large_fpn", **SMALL), scenes),
    "torchvision: Mask R-CNN": (partial(detector, "maskrcnn_resnet50_fpn", **SMALL), scenes),
    "torchvision: RetinaNet": (partial(detector, "retinanet_resnet50_fpn", **SMALL), scenes),
    "torchvision: SSDlite": (partial(detector, "ssdlite320_mobilenet_v3_large"), partial(scenes, 4)),
    "timm: EfficientNet-B0": (partial(from_timm, "efficientnet_b0"), photos),
    "timm: Swin-T": (partial(from_timm, "swin_tiny_patch4_window7_224"), photos),
    "pytorch-forecasting: TFT": (partial(forecaster, "TemporalFusionTransformer"), windows),
    "pytorch-forecasting: DeepAR": (partial(forecaster, "DeepAR"), windows),
    "torch_geometric: GAT and GCN": (partial(graph_network, False), graphs),
    "torch_geometric: top-k pooling": (partial(graph_network, True), graphs),
    "transformers: wav2vec 2.0, CTC": (partial(from_transformers, "Wav2Vec2ForCTC", layerdrop=0.0, **NARROW), speech),
    "transformers: Whisper tiny": (partial(from_transformers, "WhisperForConditionalGeneration"), spectrograms),
    "transformers: YOLOS": (partial(from_transformers, "YolosForObjectDetection", **NARROW), objects),
}


def seeded(make):
    torch.manual_seed(0)
    return make()


def main(names):
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    print("| model | allocator's peak (MB) | estimate (MB) | error | range (MB) | values |\n|---|--:|--:|--:|--:|---|")
    for name in names:
        make_module, make_batch = (partial(seeded, make) for make in CASES[name])
        result = estimate(make_module(), make_batch(), gpu="cpu")
        measured = measured_peak(make_module, make_batch, {})
        error, (low, high) = result.peak_bytes / measured - 1, result.peak_range_bytes
        miss = "" if abs(error) <= TOLERANCE or low <= measured <= high else " (miss)"
        is_bounded = any("upper bound" in line for line in result.modelled)
        values = "real steps" if "real CPU" in result.traced[0] else "bounded" if is_bounded else ""
        figures = f"{measured / 1e6:.0f} | {result.peak_bytes / 1e6:.0f} | {error:+.1%}{miss}"
        print(f"| {name} | {figures} | {low / 1e6:.0f} to {high / 1e6:.0f} | {values} |", flush=True)


if __name__ == "__main__":
    main([name for name in CASES if not sys.argv[1:] or any(word in name for word in sys.argv[1:])])
