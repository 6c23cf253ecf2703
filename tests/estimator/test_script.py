"""`lightning-prof estimate SCRIPT`, on scripts that ask for GPUs."""

import json
import os
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from lightning_prof.cli.main import main
from lightning_prof.estimator.experiments import trainer as experiments
from lightning_prof.tensors.storages import LiveBytes
from tests.estimator.modules import WEIGHT_BYTES, WIDTH

HEAD = """
import os, sys
import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from tests.estimator.modules import *

print("starting")
def loader(size):
    return DataLoader(TensorDataset(rows(4 * size), torch.zeros(4 * size, dtype=torch.long)), batch_size=size)
"""
LOOP = """
model = stack(2).to(device)
optimizer = torch.optim.AdamW(model.parameters())
for x, y in loader(512):
    optimizer.zero_grad()
    logits = model(x.to(device))
    loss = F.cross_entropy(logits.view(len(x), WIDTH).repeat(1, 8), y.to(device))
    print(loss.item())
    loss.backward()
    optimizer.step()
"""


@pytest.fixture
def command(capsys, without_sandbox):
    def run(body, *options, arguments=()):
        Path("train.py").write_text(HEAD + textwrap.dedent(body) + "\nopen('trained', 'w')")
        status = main(["estimate", "--json", *options, "train.py", *arguments])
        out, err = capsys.readouterr()
        assert status in (0, 2)
        assert status or os.listdir() == ["train.py"]
        return err if status else json.loads(out)

    return run


@pytest.mark.slow
def test_a_trainer_gives_its_module_batch_precision_and_strategy(command):
    script = """
    trainer = L.Trainer(
        accelerator="gpu", devices=4, strategy=L.pytorch.strategies.FSDPStrategy(),
        precision="bf16-mixed" if torch.cuda.is_available() else 32, logger=L.pytorch.loggers.CSVLogger("logs"),
    )
    module = SelfFed().cuda()
    trainer.logger.log_hyperparams({"a": 1})
    try:
        trainer.fit(module, loader(int(sys.argv[2])))
    finally:
        sys.exit("a failure after the stop")
    """
    before = sys.argv, list(sys.path), sys.modules["__main__"], dict(os.environ), torch.save, torch.nn.Module.__call__
    result = command(script, "--gpu", "a100", arguments=["--gpu", "6"])
    settings = [result[key] for key in ("model", "batch_size", "precision", "devices", "strategy", "verdict")]
    assert settings == ["SelfFed", 6, "bf16-mixed", 4, "fsdp", "fits"]
    assert before == (sys.argv, sys.path, sys.modules["__main__"], os.environ, torch.save, torch.nn.Module.__call__)


@pytest.mark.parametrize(("options", "counts"), [("", True), ("limit_val_batches=0", False)])
def test_a_trainers_validation_loader_is_counted(command, options, counts):
    script = f"""
    class Validated(SelfFed):
        def validation_step(self, batch):
            self.training_step(batch)

    class Data(Rows):
        def val_dataloader(self):
            return loader(2048)

    L.Trainer({options}).fit(Validated(), Data())
    """
    result = command(script)
    assert (result["batch_size"], result["peak_bytes"] > 2048 * 4 * WIDTH) == (4, counts)


def test_a_validation_loader_that_fails_is_left_out(command):
    script = """
    class Validated(SelfFed):
        def validation_step(self, batch):
            self.training_step(batch)

        def val_dataloader(self):
            return open("absent")

    L.Trainer().fit(Validated())
    """
    assert command(script)["left_out"][-1].startswith("Validation, whose first batch could not be loaded at")


@pytest.mark.slow
def test_a_script_with_lightning_cli(command):
    script = "from lightning.pytorch.cli import LightningCLI\nLightningCLI(SelfFed, seed_everything_default=0)"
    result = command(script, arguments=["fit", "--trainer.accelerator=gpu", "--trainer.devices=2", "--model.depth=1"])
    assert (result["devices"], result["strategy"], result["batch_size"]) == (2, "ddp", 2)


@pytest.mark.slow
def test_a_plain_loop_has_the_peak_of_its_real_run(command):
    result = command("device = 'cuda'" + LOOP, "--gpu", "cpu")
    names = {"device": "cpu"}
    exec(HEAD + "data = loader(512)\nloader = lambda _: data", names)
    with LiveBytes() as live:
        exec(LOOP, names)
    assert result["peak_bytes"] == pytest.approx(live.peak, rel=0.02)
    assert (result["model"], result["batch_size"], result["precision"]) == ("Sequential", 512, "32-true")
    assert result["recommended_batch_size"] > 512


@pytest.mark.slow
def test_a_plain_loop_with_autocast_accumulation_and_a_first_test(command):
    script = """
    model = torch.compile(nn.Linear(WIDTH, WIDTH, bias=False).cuda())
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler()
    with torch.no_grad():
        print([model(rows(1000).cuda()).mean().item() for _ in range(3)])
    while True:
        for _ in range(8):
            with torch.autocast(device_type="cuda", dtype=torch.float16):
                loss = model(torch.randn(16, WIDTH, device="cuda")).mean() / 8
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        optimizer.zero_grad()
    """
    result = command(script)
    assert (result["batch_size"], result["precision"]) == (16, "16-mixed")
    assert result["flops_per_step"] == 2 * 2 * 16 * WIDTH * WIDTH
    assert result["memory"]["optimizer_bytes"] == pytest.approx(2 * WEIGHT_BYTES, rel=0.01)


def test_a_plain_loop_with_two_optimizers_and_a_teacher(command):
    script = """
    maker, critic, teacher = (nn.Linear(WIDTH, WIDTH, bias=False).cuda() for _ in range(3))
    first, second = torch.optim.Adam(critic.parameters()), torch.optim.RMSprop(maker.parameters())
    for step, (x, _) in enumerate(loader(4)):
        with torch.no_grad():
            target = teacher(x)
        made = maker(x)
        critic.zero_grad()
        F.mse_loss(critic(made.detach()), target).backward()
        first.step()
        if step % 3 == 2:
            maker.zero_grad()
            critic(made).mean().backward()
            second.step()
    """
    memory = command(script)["memory"]
    copies = [round(memory[f"{part}_bytes"] / WEIGHT_BYTES) for part in ("weights", "gradients", "optimizer")]
    assert copies == [3, 2, 3]


def test_a_plain_loop_whose_model_needs_true_values(command):
    script = """
    class Sorting(nn.Linear):
        def forward(self, x):
            outputs = super().forward(x)
            assert len(set(outputs[:, 0].argsort().tolist())) == len(x)
            return outputs

    model = Sorting(WIDTH, WIDTH).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    model(rows().cuda()).sum().backward()
    optimizer.step()
    """
    assert "real CPU tensors" in command(script)["traced"][0]


@pytest.mark.slow
def test_a_language_model_in_a_plain_loop_is_resized_with_its_flattened_labels(command):
    script = """
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50)).cuda()
    optimizer, ids = torch.optim.SGD(model.parameters()), torch.ones(3, 10, dtype=torch.long)
    F.cross_entropy(model(ids).view(3 * 10, 50), ids.view(-1)).backward()
    optimizer.step()
    """
    result = command(script, "--gpu", "t4")
    assert result["tokens_per_s"][0] == pytest.approx(10 * result["samples_per_s"][0])
    assert result["recommended_batch_size"] > 1000


def test_a_large_model_in_a_plain_loop_is_never_filled(command):
    script = """
    model = stack(4, 16384).to("cuda", torch.bfloat16)
    optimizer = torch.optim.SGD(model.parameters())
    model(torch.ones(2, 16384).bfloat16().cuda()).sum().backward()
    optimizer.step()
    """
    result = command(script)
    assert (result["precision"], result["parameters"]) == ("bf16-true", 4 * (8 * 16384**2 + 5 * 16384))
    assert result["memory"]["gradients_bytes"] == 2 * result["parameters"]


RANK = """
def work(rank):
    torch.distributed.init_process_group("nccl")
    torch.cuda.set_device(rank)
    model = WRAP(stack(2).to(rank), device_ids=[rank])
    optimizer = torch.optim.SGD(model.parameters())
    torch.distributed.barrier()
    model(rows(24 // torch.distributed.get_world_size()).to(rank)).sum().backward()
    optimizer.step()
"""
DDP, FSDP = "nn.parallel.DistributedDataParallel", "torch.distributed.fsdp.FullyShardedDataParallel"


@pytest.mark.parametrize(
    ("wrap", "start", "options", "strategy"),
    [
        (DDP, "work(int(os.environ['LOCAL_RANK']))", ["--devices", "4"], "ddp"),
        (FSDP, "torch.multiprocessing.spawn(work, nprocs=4)", [], "fsdp"),
    ],
)
def test_a_plain_loop_on_several_gpus(command, wrap, start, options, strategy):
    result = command(RANK.replace("WRAP", wrap) + start, *options)
    assert (result["devices"], result["strategy"], result["batch_size"]) == (4, strategy, 6)
    assert not torch.distributed.is_initialized()


def test_fabric(command):
    script = """
    fabric = L.Fabric(accelerator="cuda", devices=2, precision="16-mixed")
    fabric.launch()
    model = stack(1)
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))
    for x, y in fabric.setup_dataloaders(loader(8)):
        fabric.backward(F.cross_entropy(model(x), y))
        optimizer.step()
    """
    result = command(script)
    assert (result["devices"], result["precision"], result["batch_size"]) == (2, "16-mixed", 8)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("pass", "without a call to Trainer.fit"),
        ("1 / 0", "train.py:13 (`1 / 0`): ZeroDivisionError"),
        ("sys.exit(2)", "exited with 2"),
        ("os.environ['LOCAL_RANK']", "give --devices N"),
        ("L.Trainer(strategy='deepspeed').fit(SelfFed())", "'deepspeed'"),
    ],
)
def test_a_script_that_does_not_reach_its_step(command, script, message):
    assert message in command(script)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give a script or --config"),
        (["absent.py"], "absent.py is not a file"),
        (["--config", "run.yaml", "train.py"], "either train.py or --config"),
        (["--config", "run.yaml", "--devices", "2"], "--devices is for a script"),
    ],
)
def test_bad_command_lines(capsys, arguments, message):
    assert main(["estimate", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("real_bytes", [0, 10**9])
def test_a_pretrained_model(command, monkeypatch, tmp_path_factory, real_bytes):
    import transformers

    monkeypatch.setattr(experiments, "_REAL_WEIGHT_BYTES", real_bytes)  # with 0 it is as a large model is
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=100))
    model.save_pretrained(folder := tmp_path_factory.mktemp("model"))
    script = """
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(sys.argv[1]).cuda().train()
    optimizer = torch.optim.AdamW(model.parameters())
    for tokens in DataLoader(torch.randint(100, (16, 8)), 4):
        tokens = tokens.to(model.device)
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
    """
    result = command(script, "--gpu", "T4", arguments=[str(folder)])
    assert (result["parameters"], result["batch_size"]) == (model.num_parameters(), 4)
    assert "Samples of more than 8 tokens, which is the length that was traced." in result["left_out"]
