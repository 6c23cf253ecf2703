import subprocess
import sys

import pytest

from lightning_prof._errors import InputError
from lightning_prof.hardware.gpus import all_gpus, find_gpu, named_gpu, peak_flops


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("RTX 4090", 165.2),
        ("rtx-4090", 165.2),
        ("NVIDIA GeForce RTX 4090", 165.2),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H100 NVL", 835),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA A100 80GB PCIe", 312),
        ("NVIDIA L4", 121),
        ("NVIDIA L40", 181),
        ("NVIDIA L40S", 362),
        ("NVIDIA RTX A6000", 154.85),
        ("Tesla T4", 65),
        ("Tesla V100-PCIE-16GB", 112),
    ],
)
def test_names(name, teraflops):
    assert peak_flops(name, "fp16") == pytest.approx(teraflops * 1e12)


@pytest.mark.parametrize(
    "name", ["NVIDIA GeForce RTX 4090 Laptop GPU", "NVIDIA A100-SXM4-40GB MIG 1g.5gb", "NVIDIA A10G", "24GB", ""]
)
def test_a_near_name_has_no_peak(name):
    assert peak_flops(name, "bf16") is None


def test_a_type_that_the_gpu_lacks_has_no_peak():
    assert peak_flops("Tesla T4", "bf16") is None


def test_the_table_is_whole_and_each_name_has_one_row():
    wanted = "3060 3070 3070ti 3080 3080ti 3090 4060 4060ti 4070 4070ti 4080 4090 5090 a6000 t4 v100 a10 a30 a40"
    assert all(map(find_gpu, f"{wanted} a100 a100_40gb l4 l40 l40s h100_sxm h100_pcie h100_nvl h200 b200".split()))
    for gpu in all_gpus():
        assert gpu.sources
        assert all(find_gpu(name) is gpu for name in (gpu.name, *gpu.aliases))


@pytest.mark.parametrize(
    ("name", "gib"), [("a100", 79.25), ("a100_40gb", 39.5), ("RTX 3090", 23.5), ("24GB", 24), ("10.5 GiB", 10.5)]
)
def test_sizes(name, gib):
    assert named_gpu(name).memory_bytes == gib * 2**30


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(InputError, match=r"'RTX 4091'.*RTX 4090"):
        named_gpu("RTX 4091")


def test_the_table_loads_without_torch():
    code = "import sys, lightning_prof.hardware.gpus as g; g.all_gpus(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
