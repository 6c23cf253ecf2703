"""Runs a variant of a program twice in a process of its own: under `lightning-prof run`, and then for the truth."""

import gc
import json
import multiprocessing
import os
import runpy
import shutil
import sys
import tempfile
import traceback
from pathlib import Path

HERE = Path(__file__).resolve().parent
TIMEOUT_S = 90
# Each process is forked from one that has imported these, and has not touched the GPU.
PRELOADED = [
    "torchvision",
    "lightning.pytorch",
    "transformers.trainer",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.llama.modeling_llama",
    "matplotlib.figure",
]


def run(program, variant):
    """A dictionary with the run's `output` and, unless it failed, its `report` and `truth`."""
    os.environ.update(HF_HUB_OFFLINE="1", PYTORCH_NVML_BASED_CUDA_CHECK="1")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    with tempfile.TemporaryDirectory() as root:
        folder, packages = Path(root, "project"), Path(root, "site-packages")
        folder.mkdir()
        packages.mkdir()
        shutil.copy(HERE / "truth.py", packages)
        shutil.copy(HERE / "programs" / f"{program}.py", folder)
        process = context.Process(target=_run_here, args=(folder / f"{program}.py", variant, packages))
        process.start()
        process.join(TIMEOUT_S)
        process.kill()
        result = {"output": (folder / "output.txt").read_text()}
        for name, file in (("report", folder / "profile/report.json"), ("truth", folder / "truth.json")):
            if file.exists():
                result[name] = json.loads(file.read_text())
        return result


def _run_here(script, variant, packages):
    os.chdir(script.parent)
    output = os.open("output.txt", os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    multiprocessing.set_start_method("fork", force=True)  # for loader workers, as under `python SCRIPT`
    sys.path.insert(0, str(packages))
    import truth

    from lightning_prof.cli.main import main

    try:
        main(["run", "--dirpath", "profile", str(script), variant])
    except RuntimeError:
        traceback.print_exc()
        return
    profiled = truth.timer
    os.environ["LIGHTNING_PROF"] = "0"
    gc.collect()
    truth.timer = bare = truth.Tracer(seconds=1)
    runpy.run_path(str(script), run_name="__main__")
    figures = {"profiled_step_s": profiled.step_s, "step_s": bare.step_s, "busy_s": bare.busy_s}
    Path("truth.json").write_text(json.dumps(figures))
