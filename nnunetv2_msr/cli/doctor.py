"""What is installed, and whether nnU-Net can use it."""

import os
import platform
from collections.abc import Iterator
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from _nnunetv2_msr_hook import EXPORTS
from nnunetv2_msr.datasets.paths import ROOT_VARIABLES

PACKAGES = ("nnunetv2_msr", "nnunetv2", "torch", "dynamic-network-architectures", "batchgeneratorsv2", "SimpleITK")


class Finding(NamedTuple):
    subject: str
    text: str
    has_failed: bool = False


def _list_versions() -> Iterator[Finding]:
    yield Finding("Python", platform.python_version())
    for package in PACKAGES:
        yield Finding(package, version(package))


def _check_directories() -> Iterator[Finding]:
    for variable in ROOT_VARIABLES:
        if not (directory := os.environ.get(variable)):
            yield Finding(variable, "not set; nnU-Net needs it to plan and train")
        elif not Path(directory).is_dir():
            yield Finding(variable, f"{directory} (not a directory yet)")
        else:
            yield Finding(variable, directory if os.access(directory, os.W_OK) else f"{directory} (read-only)")


def _check_run_settings() -> Iterator[Finding]:
    from nnunetv2_msr.networks.families import CONTROL_FAMILY
    from nnunetv2_msr.planning.request import ENV_PREFIX, read_environment_request

    read_environment_request(CONTROL_FAMILY)
    yield from (Finding(name, value) for name, value in os.environ.items() if name.startswith(ENV_PREFIX))


def _check_devices() -> Iterator[Finding]:
    import torch

    from nnunetv2_msr import ops
    from nnunetv2_msr.backends import Backend, create_backend
    from nnunetv2_msr.errors import UserError
    from nnunetv2_msr.planning.cost import GIB
    from nnunetv2_msr.runtime.threads import count_allocated_cores

    def describe_dtype(backend: Backend) -> str:
        dtype = backend.select_dtype("auto")
        return str(dtype).removeprefix("torch.") + ("" if dtype == torch.bfloat16 else " (no native bfloat16)")

    yield Finding("cpu", f"{count_allocated_cores()} cores, {describe_dtype(create_backend(torch.device('cpu')))}")
    for device in (torch.device("cuda", index) for index in range(torch.cuda.device_count())):
        backend = create_backend(device)
        try:
            backend.check_device()
        except UserError as error:
            yield Finding(str(device), str(error), has_failed=True)
            continue
        name, gib = torch.cuda.get_device_name(device), (backend.get_total_bytes() or 0) / GIB
        kernels = "fused kernels" if ops.uses_kernels(device) else "reference operators"
        yield Finding(str(device), f"{name}, {gib:.0f} GiB, {describe_dtype(backend)}, {kernels}")
    if not torch.cuda.is_available():
        yield Finding("cuda", "none; give nnU-Net's commands -device cpu")


def _check_discovery() -> Iterator[Finding]:
    import nnunetv2
    from nnunetv2.utilities.find_class_by_name import recursive_find_python_class

    is_hidden = False
    for directory, (_, patterns) in EXPORTS.items():
        path = Path(nnunetv2.__path__[0]).parent / directory
        for name in (pattern.replace("[RLAPSI]" * 3, "RAS").replace("*", "SimpleITKIO") for pattern in patterns):
            found = recursive_find_python_class(str(path), name, directory.replace("/", ".")) is not None
            is_hidden |= not found
            yield Finding(name, "visible to nnU-Net" if found else "hidden from nnU-Net", has_failed=not found)
    if is_hidden:
        trainers = files("nnunetv2_msr.trainers")
        yield Finding("fix", f"This install skips start-up files. See docs/install.md; nnUNet_extTrainer is {trainers}")


def print_report() -> bool:
    """Print the findings, and return whether all checks passed."""
    findings: list[Finding] = []
    for check in (_list_versions, _check_directories, _check_run_settings, _check_devices, _check_discovery):
        try:
            findings += check()
        except Exception as error:  # a broken install is what this command is for
            findings.append(
                Finding(check.__name__.split("_", 2)[2], f"{type(error).__name__}: {error}", has_failed=True)
            )
    for finding in findings:
        print(f"{'FAIL' if finding.has_failed else '':4} {finding.subject:30} {finding.text}")
    return not any(finding.has_failed for finding in findings)
