"""The estimate for `gpu="cpu"` against the peak of torch's real CPU allocator, over a real `Trainer.fit`.

python benchmarks/estimate_cpu.py [CASE ...]
"""

import gc
import logging
import sys
import warnings
from functools import partial

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint_sequential

from lightning_prof.estimator.api import estimate

TOLERANCE = 0.02


class Classifier(LightningModule):
    def __init__(self, network, optimizer=torch.optim.AdamW):
        super().__init__()
        self.network, self.make_optimizer = network, optimizer

    def training_step(self, batch):
        inputs, targets = batch
        loss = F.cross_entropy(self.network(inputs).flatten(0, -2), targets.flatten())
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return self.make_optimizer([parameter for parameter in self.parameters() if parameter.requires_grad])


class Gan(LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = mlp(64, 256), mlp(256, 1)

    def training_step(self, batch):
        real = batch[0]
        made = self.generator(torch.randn(len(real), 64, device=self.device))
        losses = (lambda: -self.critic(made).mean(), lambda: (self.critic(made.detach()) - self.critic(real)).mean())
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            optimizer.zero_grad()
            self.manual_backward(loss())
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(self.generator.parameters()), torch.optim.RMSprop(self.critic.parameters())]


class Checkpointed(nn.Sequential):
    def forward(self, inputs):
        return checkpoint_sequential(list(self), 3, inputs, use_reentrant=False)


class First(nn.Module):
    def forward(self, outputs):
        return outputs[0]


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids).logits


def mlp(inputs=256, outputs=10, width=1024, kind=nn.Sequential):
    hidden = [layer for _ in range(3) for layer in (nn.GELU(), nn.Linear(width, width))]
    return kind(nn.Linear(inputs, width), *hidden, nn.GELU(), nn.Linear(width, outputs))


def frozen_mlp():
    network = mlp()
    network[:5].requires_grad_(False)
    return network


def convnet():
    blocks = [(nn.Conv2d(n, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for n in (3, 32, 32, 32)]
    layers = [layer for block in blocks for layer in block]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))


def transformer(dropout=0.0, vocabulary=1000, tied=False):
    layers = [nn.TransformerEncoderLayer(128, 4, 512, dropout, batch_first=True) for _ in range(3)]
    network = nn.Sequential(nn.Embedding(vocabulary, 128), *layers, nn.Linear(128, vocabulary))
    if tied:
        network[-1].weight = network[0].weight
    return network


def recurrent(kind):
    return nn.Sequential(nn.Embedding(1000, 128), kind(128, 256, 2, batch_first=True), First(), nn.Linear(256, 1000))


def llama(lora=False):
    import peft
    import transformers

    shape = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 8, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(vocab_size=2000, num_hidden_layers=3, use_cache=False, **shape)
    model = transformers.LlamaForCausalLM(config)
    return Logits(peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"])) if lora else model)


def vectors(count):
    return lambda: (torch.randn(count, 256), torch.randint(10, (count,)))


def images():
    return torch.randn(32, 3, 32, 32), torch.randint(10, (32,))


def tokens(count=8, length=128):
    return torch.randint(1000, (count, length)), torch.randint(1000, (count, length))


momentum = partial(torch.optim.SGD, lr=0.01, momentum=0.9)
fused = partial(torch.optim.AdamW, fused=True)
foreach = partial(torch.optim.AdamW, foreach=True)

# name: module, batch, Trainer options
CASES = {
    "MLP, AdamW": (lambda: Classifier(mlp()), vectors(64), {}),
    "MLP, large batch, SGD": (lambda: Classifier(mlp(), momentum), vectors(2048), {}),
    "MLP, fused AdamW": (lambda: Classifier(mlp(), fused), vectors(64), {}),
    "MLP, foreach AdamW": (lambda: Classifier(mlp(), foreach), vectors(64), {}),
    "MLP, partly frozen": (lambda: Classifier(frozen_mlp()), vectors(512), {}),
    "MLP, checkpointed": (lambda: Classifier(mlp(kind=Checkpointed), momentum), vectors(2048), {}),
    "MLP, accumulating 4": (lambda: Classifier(mlp()), vectors(512), {"accumulate_grad_batches": 4}),
    "MLP, bf16-true": (lambda: Classifier(mlp()), vectors(64), {"precision": "bf16-true"}),
    "GAN, two optimizers": (Gan, vectors(512), {}),
    "Transformer": (lambda: Classifier(transformer()), tokens, {}),
    "Transformer, dropout": (lambda: Classifier(transformer(0.1)), tokens, {}),
    "Transformer, tied embedding": (lambda: Classifier(transformer(0, 30000, True), fused), partial(tokens, 1, 16), {}),
    "Transformer, bf16-mixed": (lambda: Classifier(transformer()), tokens, {"precision": "bf16-mixed"}),
    "GRU": (lambda: Classifier(recurrent(nn.GRU)), partial(tokens, 64, 24), {}),
    "LSTM": (lambda: Classifier(recurrent(nn.LSTM)), partial(tokens, 32, 64), {}),
    "ConvNet, batch norm": (lambda: Classifier(convnet(), momentum), images, {}),
    "Llama": (lambda: Classifier(llama()), tokens, {}),
    "Llama, LoRA": (lambda: Classifier(llama(lora=True)), tokens, {}),
}


def fit(module, make_batch, accelerator="cpu", **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator, devices=1, max_steps=3, enable_model_summary=False, **quiet, **options)
    trainer.fit(module, torch.utils.data.DataLoader(range(100), collate_fn=lambda _: make_batch()))


def measured_peak(make_module, make_batch, options):
    """Adds up the allocator's own events, so scratch space inside kernels counts too."""
    gc.collect()  # or the tensors of an earlier run, freed during this one, would be subtracted
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        fit(make_module(), make_batch, **options)
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    live = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        live += event.nbytes()
        peak = max(peak, live)
    return peak


def compare(name):
    make_module, make_batch, options = CASES[name]
    estimated = estimate(make_module(), make_batch(), gpu="cpu", **options).peak_bytes
    return measured_peak(make_module, make_batch, options), estimated


def main(names):
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    print("| case | allocator's peak (MB) | estimate (MB) | error |\n|---|--:|--:|--:|")
    for name in names:
        measured, estimated = compare(name)
        error = estimated / measured - 1
        miss = " (miss)" if abs(error) > TOLERANCE else ""
        print(f"| {name} | {measured / 1e6:.1f} | {estimated / 1e6:.1f} | {error:+.1%}{miss} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or CASES)
