"""What `strata doctor` tells the owner of a GPU to install, on machines that a folder describes."""

import pytest
from helpers.machines import write_files
from helpers.systems import linux_only

from strata._cli.doctor import examine_gpus
from strata._devices import discovery, prerequisites
from strata._errors import BackendError
from strata._support.host import gpus as system

BUILD = {"cuda": {"targets": ["sm_80"], "driver": "580"}, "hip": {"targets": ["gfx1100", "gfx1201"]}}
PROBLEMS = {
    "cuda": "the GPU failed while being looked for",
    "hip": "AMD's HIP runtime (libamdhip64.so.7 or libamdhip64.so.6) was not found",
}


def on_the_bus(vendor, model):
    fields = {"vendor": vendor, "class": "0x030000", "device": model}
    return {f"sys/bus/pci/devices/0000:03:00.0/{name}": value for name, value in fields.items()}


def radeon(version):
    driver = {"sys/module/amdgpu/refcnt": 1}
    node = {"sys/class/kfd/kfd/topology/nodes/1/properties": f"gfx_target_version {version}"}
    return on_the_bus("0x1002", "0x744c") | driver | node


GEFORCE = on_the_bus("0x10de", "0x2684")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, []),
        (GEFORCE, ["580 or later (none is loaded): `sudo ubuntu-drivers install nvidia:580-open`"]),
        (
            GEFORCE | {"sys/module/nvidia/version": "550.163.01"},
            ["580 or later (this machine has 550.163.01)"],
        ),
        (GEFORCE | {"sys/module/nvidia/version": "590.44"}, ["--gpus all"]),
        (on_the_bus("0x1002", "0x744c"), ["modprobe amdgpu", "rocm-sdk-core"]),
        (radeon(110000), ["--device /dev/kfd", "rocm-sdk-core"]),
        (radeon(110000) | {"kfd": ""}, ["rocm-sdk-core"]),
        (radeon(110000) | {"kfd": "another's"}, ["usermod -aG render", "rocm-sdk-core"]),
        (radeon(100306) | {"kfd": ""}, ["only for gfx1100, gfx1201"]),
    ],
)
@linux_only("it describes a machine in /sys")
def test_doctor_names_each_missing_step(files, expected, tmp_path, monkeypatch):
    def refuse(vendor, index):
        raise BackendError(PROBLEMS[vendor])

    write_files(tmp_path, files)
    monkeypatch.setattr(system, "SYSTEM", tmp_path / "sys")
    monkeypatch.setattr(system, "AMD_COMPUTE_DEVICE", tmp_path / "kfd")
    monkeypatch.setattr(system.os, "access", lambda path, mode: not files["kfd"])
    monkeypatch.setattr(
        system.platform, "freedesktop_os_release", lambda: {"ID": "mint", "ID_LIKE": "ubuntu debian"}
    )
    monkeypatch.setattr(prerequisites, "gpu_build", BUILD.get)
    monkeypatch.setattr(discovery, "open_gpu", refuse)
    steps = [finding.text for finding in examine_gpus({}) if finding.text.startswith(" ")]
    assert len(steps) == len(expected)
    for step, words in zip(steps, expected, strict=True):
        assert words in step
