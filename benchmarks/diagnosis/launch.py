"""Runs a script with changed settings, SimpleProfiler or gpuprof, and times it from after its imports."""

import argparse
import ast
import json
import runpy
import time
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

import settings


def run_imports(script):
    imports = [node for node in ast.parse(script.read_text()).body if isinstance(node, ast.Import | ast.ImportFrom)]
    exec(compile(ast.Module(imports, []), script, "exec"), {})
    # The first optimizer imports this, which takes about a second.
    import torch._dynamo  # noqa: F401


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--changes", type=json.loads, default={}, help="a JSON object of settings and their values")
    parser.add_argument("--simple-profiler", action="store_true", help="give every Trainer a SimpleProfiler")
    parser.add_argument("--gpuprof", action="store_true", help="run it inside gpuprof.profile()")
    parser.add_argument("script", type=Path)
    parser.add_argument("result", type=Path, help="the JSON file to write")
    arguments = parser.parse_args()
    script, result = arguments.script.resolve(), arguments.result.resolve()
    run_imports(script)
    applied = settings.apply(arguments.changes)
    profilers = settings.add_simple_profiler() if arguments.simple_profiler else []
    context = import_module("gpuprof").profile() if arguments.gpuprof else nullcontext()
    began = time.perf_counter()
    with context:
        runpy.run_path(str(script), run_name="__main__")
    seconds = time.perf_counter() - began
    actions = {action: sum(times) for profiler in profilers for action, times in profiler.recorded_durations.items()}
    result.write_text(json.dumps({"seconds": seconds, "applied": sorted(applied), "actions": actions}))


if __name__ == "__main__":
    main()
