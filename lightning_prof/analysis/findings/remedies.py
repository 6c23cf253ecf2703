"""The table from what a line does to what to do about it. The first row that fits gives the remedy.

Each row is a general cause, and has a case with a healthy twin in `tests/analysis/test_remedies.py`.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from lightning_prof.analysis.account.hotspots import Hotspot, share_of
from lightning_prof.report.clues import Clues
from lightning_prof.report.lines import Line, Samples
from lightning_prof.report.schema import Report


class Remedy(NamedTuple):
    name: str
    text: str
    call: str = ""  # a pattern for the start of the library function that the line spends its time in
    source: str = ""  # a pattern that is searched for in the line's text
    of_arithmetic: bool = False  # whether it holds for an operation on tensors too
    phase: str = ""  # a pattern for the start of the line's phase
    on_the_stack: str = ""  # a pattern that is searched for in the functions above and below the line
    only_if_it_waits: bool = False

    def fits(self, line: Line, functions: Iterable[str]) -> bool:
        if line.kind == "arithmetic" and not self.of_arithmetic:
            return False
        if not re.match(self.phase, line.phase):
            return False
        if self.only_if_it_waits and (share_of([line], "waiting_s") or 0.0) <= 0.5:
            return False
        if self.on_the_stack and not any(re.search(self.on_the_stack, function) for function in functions):
            return False
        return bool(re.match(self.call, line.call or "") and re.search(self.source, line.source or ""))


KEEP_THE_ITERATOR = (
    "Make the iterator once, before the loop, and call next() on that. A new one shuffles the whole dataset, and "
    "starts any workers anew."
)
COMPRESSION = Remedy(
    "compression",
    "The time goes to compressing, which hardly shrinks floating-point numbers. Write the file uncompressed.",
    on_the_stack=r"^(gzip|bz2|lzma)\.(\w+\.)?(write|compress)$|\.savez_compressed$",
)
_LOADING, _NOT_LOADING = r".*/data$", r"(?!.*/data$)"
_RENDERS = r"(^|\.)_?render$"
# These are waste even where they pass for the model's own arithmetic.
_SLOW_CALLS = (
    Remedy(
        "unique_rows",
        "With a dimension, unique compares whole rows one by one. Pack each row into one integer, and take the unique "
        "values of those.",
        source=r"unique\(.*(dim|axis)\s*=",
        on_the_stack="unique",
        of_arithmetic=True,
    ),
    Remedy(
        "preconditioner",
        "The optimizer factorises matrices, which change little from step to step. Refresh them less often, such as "
        "every 50 steps.",
        phase="gradient/optimizer",
        on_the_stack=r"(?i)(^|[._])(eigh?|svd|qr|cholesky|inv|inverse)($|_)",
        of_arithmetic=True,
    ),
)
REMEDIES = (
    *_SLOW_CALLS,
    # Work that is done again
    Remedy("new_iterator", KEEP_THE_ITERATOR, source=r"next\(\s*iter\(", of_arithmetic=True),
    Remedy(
        "growing_array",
        "That copies all the earlier rows each time. Keep the pieces in a list, and join them once at the end.",
        source=r"^([\w.]+) = \w+\.(cat|concat|concatenate|append|[hv]stack)\(\s*[\[(]?\s*\1\b",
        of_arithmetic=True,
    ),
    Remedy("pretrained", "Load that once, before training, and keep it.", r".*\.from_pretrained$"),
    Remedy("new_environment", "Make the environment once, and reset it for each episode.", r"gym(nasium)?\.make"),
    Remedy(
        "vocabulary",
        "That builds the whole vocabulary at each use. Look a token up with token_to_id or convert_tokens_to_ids, or "
        "take the vocabulary once and keep it.",
        on_the_stack=r"\.get_vocab$|Tokenizer\w*\.vocab$|Backend\.vocab$",
    ),
    Remedy(
        "listing",
        "List the files once, before training, and keep the list.",
        r"glob\.|(os|posix)\.(listdir|walk|scandir)|pathlib\..*(glob|iterdir)",
    ),
    Remedy(
        "reading_again",  # a dataset may well read another file for each sample
        "If it reads the same data each time, read that once and keep it.",
        r"\w*json\.load|pickle\.load|yaml\.|pandas\.read_|(torch|numpy)\.load",
        phase=_NOT_LOADING,
    ),
    # Containers that are slow to index or to search
    Remedy(
        "list_search",
        "`in` goes through a list item by item. If that is what it searches, make it a set.",
        r"operator\.contains",
    ),
    Remedy(
        "list_index", "index() goes through a list item by item. Make a dict from item to position, once.", r"\.index$"
    ),
    Remedy(
        "npz",
        "An .npz file reads a whole array at each access. Take the array out once, or memory-map it as an .npy file.",
        r"numpy\.NpzFile\.__getitem__",
        source=r"\]\s*\[",
    ),
    Remedy(
        "table_scan",
        "That goes through the whole table for each lookup. Group its rows by that key once, and keep them in a dict.",
        r"pandas\.",
        source=r"\[.*(==|\.isin\(|\.eq\().*\]|\.query\(",
    ),
    Remedy("table_file", "Write less, or less often.", r"pandas\..*\.to_(csv|json|parquet|pickle)"),
    Remedy(
        "table_rows",
        "Convert the columns to arrays once, with to_numpy(), and index those.",
        r"pandas\..*(__getitem__|__getattr__|iterrows|itertuples|values|to_numpy|_ixs)",
    ),
    Remedy(
        "dataset_column",
        "A column of a Hugging Face dataset is slow to index. Convert it to an array once.",
        r"datasets\.(Dataset|Column)\.",
        source=r"\[\s*[\"'][^\]]*\]\s*\[",
    ),
    Remedy(
        "permutation",
        "That shuffles every index to pick a few. Draw them with randint, or with random.sample(range(n), k).",
        source=r"choice\(.*replace=False|(randperm|permutation)\(.*\)\[\s*:",
        of_arithmetic=True,
    ),
    Remedy(
        "replay_container",
        "A deque is slow to index or to copy. Keep the buffer in arrays that are allocated once, and index those.",
        source=r"random\.sample\((?!range)",
    ),
    Remedy(
        "tensor_from_list",
        "Build the tensor from one NumPy array, and not from a list.",
        r"torch\.(tensor|Tensor|\w+Tensor)$",
    ),
    # Work that can be done ahead of training
    Remedy(
        "tokenizing",
        "Tokenize the texts once, in batches, before training, and keep the ids.",
        r"transformers\..*Tokenizer\w*\.(__call__|encode|tokenize)",
        phase=_LOADING,
    ),
    Remedy(
        "scans",
        "Each epoch reads and decodes the same scans. Keep them after their fixed transforms, as MONAI's CacheDataset "
        "and PersistentDataset do.",
        r"(nibabel|pydicom|SimpleITK|itk)\.",
        phase=_LOADING,
    ),
    # Frames. Inside an environment's step they may be its observations, unless it waits to show them.
    Remedy(
        "rendering",
        "Draw frames only in the episodes that someone will watch. Otherwise leave render_mode at None.",
        phase="rollout(/render)?$",
        on_the_stack=_RENDERS,
        of_arithmetic=True,
    ),
    Remedy(
        "window",
        "The environment shows each frame, at a speed for people. Train with render_mode=None.",
        phase="rollout",
        on_the_stack=_RENDERS,
        only_if_it_waits=True,
    ),
    # Housekeeping, metrics and logs
    COMPRESSION,
    Remedy(
        "edit_distance",
        "That edit distance is computed in Python, one cell at a time. Use a compiled one, such as rapidfuzz's, or "
        "compute it for the whole batch with arrays.",
        on_the_stack=r"(?i)^(?!rapidfuzz|levenshtein\.).*(edit_?distance|levenshtein)",
    ),
    Remedy(
        "collection", "Remove the gc.collect(), or call it once an epoch. Tensors are freed without it.", r"gc\.collect"
    ),
    Remedy(
        "deep_copy",
        "Copy less often, or only what changes. load_state_dict updates a model's copy in place.",
        r"copy\.deepcopy",
    ),
    Remedy(
        "logged_keys",
        "Each key of self.log has a cost on every step. Log fewer, or log them every few steps.",
        r".*LightningModule\.log",
    ),
    Remedy(
        "metric_computed",
        "Call the metric's update() in the step, and compute() once an epoch.",
        r"torchmetrics\..*(forward|compute)",
        phase=_NOT_LOADING,
    ),
    Remedy(
        "metric_in_validation",
        "Compute that metric on a part of the validation set, or in fewer of the validations.",
        r"torchmetrics\.",
        phase="validation",
    ),
    Remedy(
        "metric_updated",
        "Update the metrics every few steps, or only in validation.",
        r"torchmetrics\.",
        phase=_NOT_LOADING,
    ),
    Remedy(
        "score",
        "Keep the predictions, and compute this once an epoch.",
        r"(sklearn|scipy\.stats)\.(?!_)",
        phase=_NOT_LOADING,
    ),
    Remedy("histogram", "Make histograms only every few hundred steps.", r".*histogram", phase=_NOT_LOADING),
    Remedy("plot", "Plot less often, or save the numbers and plot them afterwards.", r"(matplotlib|seaborn|plotly)\."),
    Remedy("writing", "Write less, or less often.", r"torch\.(save|SummaryWriter)|\w*json\.dump|pickle\.dump"),
    Remedy("printing", "Print less, or less often.", r"print$|logging\.|tqdm\."),
    Remedy(
        "device_wait",
        "Remove the call from the loop. It makes the host and the GPU take turns.",
        r"torch\.(empty_cache|synchronize)",
    ),
)
VECTORISE = "Replace the loop by operations on whole tensors or arrays."
# What an operation on arrays can take the place of: an operator, a method of a number or a tensor, or mathematics.
_ON_ELEMENTS = re.compile(
    r"$|\.(?!split|get|join|lower|strip|encode|decode|read|write)|(torch|numpy|math|random)\.|(abs|min|max|int|float|round)$"
)


def remedy_for(report: Report, line: Line) -> Remedy | None:
    functions = _usual_functions(report.samples or Samples(), line)
    return next((remedy for remedy in REMEDIES if remedy.fits(line, functions)), None)


def _usual_functions(samples: Samples, line: Line) -> list[str]:
    """Those that are on the stack, above the line or below it, for most of its time."""
    seconds: dict[str, float] = defaultdict(float)
    total_s = 0.0
    for stack in samples.stacks:
        frames = samples.frames_of(stack) if stack.phase == line.phase else []
        if line.place in frames:
            total_s += stack.seconds
            for function in {frame.function for frame in frames}:
                seconds[function] += stack.seconds
    return [function for function in seconds if seconds[function] > total_s / 2]


def is_a_slow_call(report: Report, hotspot: Hotspot) -> bool:
    return remedy_for(report, hotspot.line) in _SLOW_CALLS


def specific_advice(report: Report, hotspot: Hotspot | None) -> str:
    """What to do about the line, where what it does says more than "make it cheaper". Otherwise empty."""
    if hotspot is None:
        return ""
    line = hotspot.line
    remedy = remedy_for(report, line)
    if remedy is not None:
        return remedy.text
    return VECTORISE if is_a_loop_over_elements(report, hotspot) else ""


def is_a_loop_over_elements(report: Report, hotspot: Hotspot) -> bool:
    """Whether it is a loop of the user's that an operation on arrays could replace."""
    line = hotspot.line
    has_many_passes = line.loop is not None and Clues.of(report).is_element_loop(line.loop)
    return has_many_passes and hotspot.is_loop and _ON_ELEMENTS.match(line.call or "") is not None


def line_advice(report: Report, hotspot: Hotspot) -> str:
    advice = specific_advice(report, hotspot)
    if advice:
        return advice
    if hotspot.line.where == "thread" and hotspot.waits:
        return "Make that line cheaper, or share its work among more threads."
    if hotspot.line.where == "thread":
        return "Make that line cheaper, or share its work among processes, as threads that run Python take turns."
    if hotspot.waits:
        return "Do that less often, or on a background thread, so that training does not wait for it."
    return "Make that line cheaper, or run it less often."
