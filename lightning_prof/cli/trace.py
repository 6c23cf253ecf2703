"""`lightning-prof trace`: read a torch.profiler trace, and say why the GPU waits."""

import argparse
import json
import os

from lightning_prof._errors import InputError
from lightning_prof._secrets import masked


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="FILE", help="a trace from torch.profiler or TraceCapture, plain or gzipped")
    parser.add_argument("--json", action="store_true", help="print the figures and findings as JSON")


def run(arguments: argparse.Namespace) -> int:
    import msgspec

    from lightning_prof.analysis.findings import find_in_trace
    from lightning_prof.analysis.traces.costs import costliest_operators
    from lightning_prof.analysis.traces.gpu import gpu_summary
    from lightning_prof.analysis.traces.operators import operators_of
    from lightning_prof.analysis.traces.reading import read_file
    from lightning_prof.analysis.traces.trace import Trace

    trace = Trace(read_file(arguments.path))
    gpu = gpu_summary(trace)
    if gpu is None:
        raise InputError(
            f"{arguments.path} has no device events: it is a trace of the CPU only. Record one on a GPU, with "
            "ProfilerActivity.CUDA among its activities."
        )
    findings = find_in_trace(gpu, operators_of(trace), trace.events.gpu_name)
    gpu, operators, findings = masked((gpu, costliest_operators(trace, {}), findings))
    if arguments.json:
        content = msgspec.to_builtins(gpu) | msgspec.to_builtins({"operators": operators, "findings": findings})
        print(json.dumps(content, indent=2))
    else:
        from lightning_prof.render.console.trace import print_trace

        print_trace(os.path.basename(arguments.path), gpu, operators, findings)
    return 0
