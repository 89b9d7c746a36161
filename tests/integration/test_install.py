"""Installs outside the checkout. Each environment borrows the dependencies of this one, but not its .pth files."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import nnunetv2
import numpy as np
import pytest

from datasets import SHORT, TINY, read_array, run, run_in_process

CHECKOUT = Path(__file__).parents[2]
DEPENDENCIES = Path(sysconfig.get_path("purelib"))
FIND = "from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name as find\n"


class Environment:
    def __init__(self, directory):
        self.directory = directory
        venv.create(directory / "venv")
        self.site = Path(sysconfig.get_path("purelib", vars={"base": directory / "venv"}))
        borrowed = directory / "borrowed"
        borrowed.mkdir()
        for path in DEPENDENCIES.iterdir():
            if "nnunetv2_msr" not in path.name and path.name != "__pycache__":
                (borrowed / path.name).symlink_to(path)
        (self.site / "borrowed.pth").write_text(str(borrowed))

    def python(self, *arguments, succeeds=True, **variables):
        command = [self.directory / "venv/bin/python", *map(str, arguments)]
        result = subprocess.run(command, cwd=self.directory, env=os.environ | variables, capture_output=True, text=True)
        assert (result.returncode == 0) == succeeds, result.stdout[-2000:] + result.stderr[-4000:]
        return result.stdout + result.stderr

    def install(self, *arguments):
        self.python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", *arguments)

    def command(self, name, *arguments, **variables):
        code = f"from importlib.metadata import entry_points; [*entry_points(name={name!r})][0].load()()"
        return self.python("-c", code, *arguments, **variables)


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the working tree."""
    directory = tmp_path_factory.mktemp("source") / "project"
    shutil.copytree(
        CHECKOUT, directory, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "msr_demo", "__pycache__")
    )
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Add all"]):
        subprocess.run(["git", *arguments], cwd=directory, check=True, capture_output=True)
    return directory


@pytest.fixture(scope="module")
def wheel(source):
    """Built from the source distribution, so that both are tested."""
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "-o", source.parent, source], check=True)
    return next(source.parent.glob("*.whl"))


def test_the_wheel_holds_nothing_of_nnunets_and_no_stray_package(wheel):
    top_level = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    assert top_level == {"nnunetv2_msr", "nnunetv2_msr.pth", "nnunetv2_msr.start", "_nnunetv2_msr_hook.py"}


def test_an_install_from_git_is_found(environment, source):
    environment.install(f"git+{source.as_uri()}")
    assert "nnUNetTrainerUNesT'>" in environment.python("-c", FIND + "print(find('nnUNetTrainerUNesT'))")


def test_an_install_trains_predicts_and_uninstalls(environment, ct, wheel, tmp_path):
    before = set(environment.site.iterdir())
    environment.install(wheel)
    assert environment.python("-c", "import nnunetv2_msr; print(nnunetv2_msr.__file__)").startswith(
        str(environment.site)
    )
    model = ("-tr", "nnUNetTrainerMSRUNet", "-p", ct.plans(SHORT, TINY), "-device", "cpu")
    environment.command("nnUNetv2_train", ct.id, "2d", 0, *model)
    predict = ("nnUNetv2_predict", "-i", ct.raw / "imagesTs", "-d", ct.id, "-c", "2d", "-f", 0, *model)
    environment.command(*predict, "-o", tmp_path / "masks", "-npp", 1, "-nps", 1)
    run_in_process(*predict, "-o", tmp_path / "expected", "-npp", 0, "-nps", 0)
    assert np.array_equal(*(read_array(tmp_path / name / "case_005.nii.gz") for name in ("masks", "expected")))
    environment.python("-m", "pip", "uninstall", "-y", "nnunetv2_msr")
    assert {path for path in environment.site.iterdir() if path.name != "__pycache__"} == before


def test_editable_installs_of_both_work_in_a_spawned_worker(environment, source, tmp_path):
    checkout = tmp_path / "nnUNet"
    shutil.copytree(nnunetv2.__path__[0], checkout / "nnunetv2")
    (checkout / "pyproject.toml").write_text(
        '[project]\nname = "nnunetv2"\nversion = "2.8.1"\n[tool.setuptools.packages.find]\ninclude = ["nnunetv2*"]'
    )
    for path in (tmp_path / "borrowed").glob("nnunetv2*"):
        path.unlink()
    environment.install("-e", checkout, "-e", source)
    code = (
        "import multiprocessing, importlib.util, nnunetv2\n"
        "assert not importlib.util.find_spec('plans') and not importlib.util.find_spec('trainers')\n"
        "print(nnunetv2.__file__, multiprocessing.get_context('spawn').Pool(1).apply(find, ['nnUNetTrainerUNesT']))"
    )
    output = environment.python("-c", FIND + code)
    assert str(checkout) in output
    assert "nnunetv2_msr.training.trainers.nnUNetTrainerUNesT" in output


def test_a_broken_plugin_leaves_stock_nnunet_working(environment, wheel):
    environment.install(wheel)
    (environment.site / "nnunetv2_msr/errors.py").write_text("raise AttributeError('the real cause')")
    output = environment.python(
        "-c", FIND + "print(find('nnUNetTrainer_5epochs')); find('nnUNetTrainerUNesT')", succeeds=False
    )
    assert "nnUNetTrainer_5epochs'>" in output
    assert "ImportError: nnunetv2_msr could not load nnUNetTrainerUNesT: the real cause" in output


def test_an_install_that_ignores_start_up_files(environment, wheel):
    environment.install(wheel)
    for name in ("nnunetv2_msr.pth", "nnunetv2_msr.start"):
        (environment.site / name).unlink()
    directory = environment.site / "nnunetv2_msr/trainers"
    assert str(directory) in environment.python(
        environment.directory / "venv/bin/nnUNetv2_msr", "doctor", succeeds=False
    )
    code = "print(find('nnUNetTrainerUNesT'), find('nnUNetTrainerMSRUNet_meanFusion').settings)"
    assert "'fusion': 'mean'" in environment.python("-c", FIND + code, nnUNet_extTrainer=str(directory))
    code = "find('nnUNetTrainer'); import nnunetv2_msr; nnunetv2_msr.register(); print(find('nnUNetTrainerUNesT'))"
    assert "nnUNetTrainerUNesT'>" in environment.python("-c", FIND + code)


def test_starting_python_or_our_command_loads_no_heavy_package():
    code = "import sys; import nnunetv2_msr.cli; print({'torch', 'numpy', 'nnunetv2'} & sys.modules.keys())"
    assert run("python", "-c", code).strip() == "set()"


def test_our_commands_end_without_a_report_of_leaks():
    code = "from nnunetv2_msr.runtime.imports import suspend_garbage_collection as s\nwith s(): import torch._dynamo"
    assert "leaked" not in run("python", "-c", code)


def test_doctor():
    output = run("nnUNetv2_msr", "doctor")
    assert output.count("visible to nnU-Net") == 22
    assert "nnUNet_msr_epoch is not a setting" in run_in_process(
        "nnUNetv2_msr", "doctor", succeeds=False, nnUNet_msr_epoch="1"
    )
