"""Padding: how it is read from a batch, and what is said of it."""

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_prof import ProfilerSuite
from lightning_prof.analysis.findings import find
from lightning_prof.collectors import system
from lightning_prof.render.wording.steps import step_facts
from lightning_prof.tensors.batches import Lengths, lengths_in
from tests import toys
from tests.step.programs import kinds, line_of, train

pytestmark = pytest.mark.usefixtures("clock")
IDS = torch.tensor([[5, 6, 7, 9], [8, 9, 0, 0], [3, 0, 0, 0]])
MASK = IDS != 0
UNEVEN, EVEN = [2, 2, 2, 34] * 40, [9, 10, 10, 11] * 40


@pytest.mark.parametrize(
    "batch",
    [
        {"input_ids": IDS, "attention_mask": MASK.long()},
        {"attention_mask": MASK.flip(1)},
        {"attention_mask": MASK * torch.tensor([1, 1, 2, 2])},
        ({"query_attention_mask": MASK}, torch.ones(3)),
        {"ids": IDS, "mask": MASK},
        {"tokens": IDS, "padding_mask": ~MASK},
        [IDS, MASK.long(), torch.ones(3)],
        [IDS[..., None].float().expand(3, 4, 5), MASK.float()],
    ],
    ids=range(8),
)
def test_a_mask_is_found(batch):
    assert lengths_in(batch) == [Lengths(4, [4, 2, 1])]


@pytest.mark.parametrize(
    "batch",
    [
        {"input_ids": IDS},
        [torch.arange(12).view(3, 4), MASK],  # labels, or the ends of episodes
        [IDS, torch.tensor([[1, 0, 1, 0]] * 3)],
        [MASK.long(), MASK.float()],
        {"attention_mask": torch.ones(3, 1, 4, 4)},
        {"attention_mask": MASK.to("meta")},
        {"attention_mask": MASK.to_sparse()},
    ],
    ids=range(7),
)
def test_other_tensors_are_no_mask(batch):
    assert lengths_in(batch) == []


def padded(lengths, width):
    mask = torch.arange(width) < torch.tensor(lengths)[:, None]
    return {"input_ids": mask.long(), "attention_mask": mask}


def to_a_width(lengths):  # here
    return padded(lengths, 100)


def to_the_longest(lengths):  # here
    return padded(lengths, max(lengths))


class Collator:
    padding = "max_length"

    def __call__(self, lengths):
        return padded(lengths, 100)


class PaddedRows(Dataset):
    def __len__(self):
        return len(EVEN)

    def __getitem__(self, index):  # here
        return {key: rows[0] for key, rows in padded([EVEN[index]], 100).items()}


def run(loader, **options):
    model = nn.Embedding(2, 2)
    return train(model, lambda batch: model(batch["input_ids"]).sum(), loader, record_operators=False, **options)


def test_padding_to_a_fixed_width():
    report = run(DataLoader(EVEN, 4, collate_fn=to_a_width))
    assert (report.steps.padding_share, report.steps.real_tokens_per_s) == pytest.approx((0.9, 40 / 0.06))
    assert step_facts(report)["Speed"][:2] == ["667 real tokens/s", "90% of tokens are padding"]
    [finding] = report.findings
    assert (finding.kind, finding.place.line) == ("padding", line_of(to_a_width))
    assert finding.seconds_lost == pytest.approx(0.89 * 37 * 0.06)
    assert ("to_a_width padded to 100" in finding.evidence, "like length" in finding.advice) == (True, False)


def test_both_remedies_are_given_with_what_each_saves():
    [finding] = run(DataLoader(UNEVEN, 4, collate_fn=to_a_width)).findings
    assert (
        "The 66% that lie past" in finding.evidence,
        "like length as well would leave out 90%" in finding.advice,
    ) == (True,) * 2


def test_uneven_lengths():
    [finding] = run(DataLoader(UNEVEN, 4, collate_fn=to_the_longest)).findings
    assert (finding.place.line, "like length" in finding.advice) == (line_of(to_the_longest), True)
    assert finding.seconds_lost == pytest.approx((1 - 10 / 34) * 37 * 0.06)


def test_the_setting_or_the_dataset_is_named():
    [finding] = run(DataLoader(EVEN, 4, collate_fn=Collator())).findings
    assert finding.advice.startswith('Give Collator padding="longest".')
    loader = DataLoader(PaddedRows(), 4)
    [finding] = run(loader).findings
    assert (finding.place.line, "The dataset pads" in finding.evidence) == (line_of(PaddedRows), True)


@pytest.mark.parametrize("lengths", [EVEN, sorted(UNEVEN)], ids=["even", "grouped"])
def test_a_healthy_twin(lengths):
    report = run(DataLoader(lengths, 4, collate_fn=to_the_longest))
    assert (kinds(report), report.steps.padding_share < 0.1) == ([], True)


def test_a_step_that_is_mostly_python_gains_nothing():
    model = nn.Embedding(2, 2)
    report = train(model, lambda batch: model(batch["input_ids"]).sum(), DataLoader(EVEN, 4, collate_fn=to_a_width))
    report.operators.total_s = 0.1
    assert find(report) == []


def test_real_tokens_do_not_depend_on_what_tokens_fn_counts():
    report = run(DataLoader(EVEN, 4, collate_fn=to_a_width), tokens_fn=lambda batch: int(batch["attention_mask"].sum()))
    assert report.steps.real_tokens_per_s == pytest.approx(report.steps.tokens_per_s)


class OnADevice(pl.LightningModule):
    """Its batches go where their values cannot be read."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return {key: value.to("meta") for key, value in batch.items()}

    def training_step(self, batch):
        toys.spend(10)
        return self.weight.sum()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def test_a_trainers_batch_is_read_before_it_goes_to_the_device(cuda):
    training, validation = DataLoader(EVEN, 4, collate_fn=to_a_width), DataLoader(EVEN, 4, collate_fn=to_the_longest)
    report = toys.profile(OnADevice(), train=training, val=validation, suite=ProfilerSuite(), val_check_interval=2)
    assert report.steps.padding_share == pytest.approx(0.9)


def test_gains_multiply(monkeypatch):
    monkeypatch.setattr(system, "emulated_types", lambda: ["bfloat16"])
    report = run(DataLoader(EVEN, 4, collate_fn=to_a_width))
    report.internal["clues.precision"] = "bf16-mixed"
    precision, padding = find(report)
    assert (precision.seconds_lost, padding.seconds_lost) == pytest.approx((1.11, 0.89 * 1.11))
    assert "take about 1.98 s (82% of the run). With the other findings mended, 988 ms of that" in padding.evidence


@pytest.mark.parametrize("lengths", [[2, 2, 2, 2, 34, 34, 34, 34] * 20, EVEN], ids=["differing", "alike"])
def test_lengths_are_named_as_the_cause_of_an_imbalance(lengths):
    report = run(DataLoader(lengths, 4, collate_fn=to_the_longest))
    report.system.world_size, report.imbalance_s = 2, 0.02
    [finding] = find(report)
    assert finding.kind == "imbalance"
    assert ("differ in length" in finding.evidence) == (finding.place is not None) == (lengths is not EVEN)


def test_a_decoders_padding_is_read_from_its_labels():
    labels = torch.tensor([[4, -100, -100]] * 3)
    assert lengths_in({"attention_mask": MASK, "labels": labels}) == [Lengths(4, [4, 2, 1]), Lengths(3, [1, 1, 1])]
    assert len(lengths_in({"attention_mask": MASK, "labels": IDS.masked_fill(IDS < 7, -100)})) == 1  # a prompt's
    assert len(lengths_in({"attention_mask": MASK, "labels": torch.ones(3, 7, dtype=torch.long)})) == 1  # classes


def test_longer_batches_are_named_as_the_cause_of_a_straggler():
    reports = []
    for rank, length in enumerate((10, 40)):
        model = nn.Embedding(2, 2)
        loader = DataLoader([length] * 160, 4, collate_fn=to_the_longest)
        report = train(model, lambda batch, model=model: model(batch["input_ids"]).sum(), loader, length, 50 - length)
        report.rank, report.system.world_size = rank, 2
        reports.append(report)
    [finding] = toys.merged_from(*reports).findings
    assert (finding.kind, "160 tokens, where the others have 40" in finding.evidence) == ("straggler", True)
