"""Batches that are largely padding."""

from collections.abc import Iterator

from lightning_prof._phases import STAGE_PHASE
from lightning_prof._units import amount, duration
from lightning_prof.analysis import thresholds
from lightning_prof.analysis.account.arithmetic import arithmetic, claim_part, take_part_of
from lightning_prof.analysis.account.costs import Account
from lightning_prof.analysis.findings.wording import is_run_by_transformers, sentences
from lightning_prof.report.clues import Clues
from lightning_prof.report.findings import Finding
from lightning_prof.report.schema import Report


def padding(account: Account) -> Iterator[Finding]:
    report, clues = account.report, Clues.of(account.report)
    share = report.steps.padding_share
    if share is None:
        return
    # Each of these is the share of today's positions that a remedy would leave out.
    by_trimming = clues.padding_past_the_longest
    by_grouping = 1 - (1 - share) / max(1 - clues.padding_when_grouped, 1e-9)
    is_too_wide = by_trimming >= thresholds.LEAST_FIXED_PADDING
    if not is_too_wide and by_grouping < thresholds.LEAST_UNEVEN_PADDING:
        return
    costs = arithmetic(account)
    scaling_s = costs.seconds
    if report.operators is not None:  # Python's part of a pass is as long for any batch
        scaling_s = min(scaling_s, report.operators.total_s)
    gain_s = scaling_s * (by_trimming if is_too_wide else by_grouping)
    if not account.matters(gain_s, account.steps):
        return
    evidence = (
        f"{share:.0%} of the batches' positions are padding, and a sample has {amount(clues.mean_length)} tokens."
    )
    if is_too_wide:
        evidence = sentences(evidence, _who_pads_to_a_width(clues))
        evidence += f" The {by_trimming:.0%} that lie past their batch's longest sample"
        advice = _trimming(report, clues)
        if by_grouping - by_trimming >= thresholds.LEAST_FIXED_PADDING * (1 - by_trimming):
            advice += (
                f" Batching samples of like length as well would leave out {by_grouping:.0%} of the positions, about "
                f"{duration(scaling_s * by_grouping)}."
            )
        if report.compile is not None:
            advice += " Compiled code needs few shapes, so round the width up to a multiple of 64."
    else:
        evidence += (
            f" Their lengths differ, and {clues.collator or 'the loader'} pads each batch to its longest. The "
            f"{by_grouping:.0%} that batches of like lengths would not have"
        )
        advice = f"{_grouping(report)} That changes which samples meet in a batch."
    evidence += f" take about {account.in_words(gain_s)}."
    finding = Finding("padding", STAGE_PHASE[report.stage], evidence=evidence, advice=advice, place=clues.padding_place)
    yield claim_part(account, take_part_of(account, costs, gain_s, ("precision",)), finding, gain_s)


def _who_pads_to_a_width(clues: Clues) -> str:
    width = f"to {clues.fixed_width:,}" if clues.fixed_width else "far past its longest sample"
    if clues.dataset_pads:
        return f"The dataset pads every sample {width}."
    if not clues.collator:
        return f"Every batch is padded {width}."
    setting = f", as it has {clues.padding_setting}" if clues.padding_setting else ""
    return f"Every batch comes from {clues.collator} padded {width}{setting}."


def _trimming(report: Report, clues: Clues) -> str:
    if clues.padding_setting:
        return f'Give {clues.collator} padding="longest".'
    if is_run_by_transformers(report):
        return (
            'Tokenize without padding="max_length", and let a collator such as DataCollatorWithPadding pad each batch.'
        )
    if not clues.dataset_pads:
        return 'Pad each batch only to its longest sample. For a tokenizer that is padding="longest".'
    return "Keep the samples unpadded, and pad each batch to its longest in a collate_fn, as pad_sequence does."


def _grouping(report: Report) -> str:
    if is_run_by_transformers(report):
        return (
            'Batch samples of like length, with train_sampling_strategy="group_by_length" (group_by_length=True before '
            "transformers 5), or pack them."
        )
    return "Batch samples of like length, with a batch sampler that sorts within large shuffled groups, or pack them."
