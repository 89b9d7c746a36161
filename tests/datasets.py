"""Generated data sets, planned and preprocessed by nnU-Net, and helpers that train on them."""

import csv
import io
import itertools
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import uuid
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path

import numpy as np
import psutil
import pytest
import SimpleITK as sitk
import torch
from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor
from nnunetv2.experiment_planning.plan_and_preprocess_api import plan_experiments
from nnunetv2.run.run_training import get_trainer_from_args
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from nnunetv2.utilities.utils import get_filenames_of_train_images_and_targets

from nnunetv2_msr.phantoms import phantom, write_dataset
from nnunetv2_msr.planning.request import merge_requests

# Without them, torch's stand-in for a 3D convolution takes minutes, much memory, and another layout.
HAS_BFLOAT16_KERNELS = torch.ops.mkldnn._is_mkldnn_bf16_supported()
CPU = torch.device("cpu")
SHORT = {"batch_size": 2, "recipe": {"epochs": 1, "iterations": 2, "seed": 0}}
TINY = {"size": "tiny"}
ORIENTATIONS = ["".join(x) for axes in itertools.permutations(["LR", "AP", "SI"]) for x in itertools.product(*axes)]


def read_json(path):
    return json.loads(Path(path).read_text())


def read_csv(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_array(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


def get_program_path(name):
    return str(Path(sysconfig.get_path("scripts"), name))


def assert_terminated(processes):
    assert [
        process for process in psutil.wait_procs(processes, 10)[1] if process.status() != psutil.STATUS_ZOMBIE
    ] == []


def run(name, *arguments, succeeds=True, **variables):
    """Run an installed command, and return what it printed."""
    command = [get_program_path(name), *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=600)
    output = result.stdout + result.stderr
    assert (result.returncode == 0) == succeeds, output[-4000:]
    return output


def run_in_process(name, *arguments, succeeds=True, **variables):
    """Like `run`, but call the command's entry point in this process, which saves importing torch."""
    (entry_point,) = entry_points(group="console_scripts", name=name)
    output, thread_count, exit_code = io.StringIO(), torch.get_num_threads(), 0
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(output), redirect_stderr(output):
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        for variable, value in variables.items():
            patch.setenv(variable, value)
        try:
            exit_code = entry_point.load()() or 0
        except SystemExit as error:
            exit_code = error.code or 0
        finally:
            torch.set_num_threads(thread_count)  # nnU-Net's commands set it for the process
    assert (exit_code == 0) == succeeds, output.getvalue()[-4000:]
    return output.getvalue()


@dataclass
class Dataset:
    root: Path
    name: str

    @property
    def id(self):
        return int(self.name[7:10])

    @property
    def raw(self):
        return self.root / "raw" / self.name

    @property
    def preprocessed(self):
        return self.root / "preprocessed" / self.name

    def prepare(self, configurations, planner="ExperimentPlanner"):
        extractor = DatasetFingerprintExtractor(self.id, num_processes=1)
        extractor.num_foreground_voxels_for_intensitystats = 10**6  # its own 10**8 take many seconds
        extractor.run()
        self.preprocess(plan_experiments([self.id], planner), configurations)
        return self

    def preprocess(self, plans_name, configurations):
        """Write nnUNet_preprocessed with nnU-Net's function for one case. The docs' tests run its whole command."""
        plans, description = (
            PlansManager(read_json(self.preprocessed / f"{plans_name}.json")),
            read_json(self.raw / "dataset.json"),
        )
        cases = get_filenames_of_train_images_and_targets(str(self.raw), description)
        for configuration in map(plans.get_configuration, configurations):
            (directory := self.preprocessed / configuration.data_identifier).mkdir(exist_ok=True)
            for name, files in cases.items():
                configuration.preprocessor_class(verbose=False).run_case_save(
                    str(directory / name), files["images"], files["label"], plans, configuration, description
                )
        shutil.copytree(self.raw / "labelsTr", self.preprocessed / "gt_segmentations", dirs_exist_ok=True)

    def plans(self, *blocks, name=None, source="nnUNetPlans", edit=None):
        """Write plans that share the source's data and hold the merged "msr" blocks. Returns their name."""
        plans = read_json(self.preprocessed / f"{source}.json")
        plans["plans_name"] = name or f"Plans{uuid.uuid4().hex[:8]}"
        for configuration in plans["configurations"].values():
            for block in blocks:
                configuration["msr"] = merge_requests(configuration.get("msr", {}), block)
        if edit:
            edit(plans)
        (self.preprocessed / f"{plans['plans_name']}.json").write_text(json.dumps(plans))
        return plans["plans_name"]

    def trainer(self, name, configuration, plans="nnUNetPlans", fold=0, resume=False, device=CPU):
        return get_trainer_from_args(self.name, configuration, fold, f"nnUNetTrainer{name}", plans, resume, device)

    def get_model_directory(self, name, plans, configuration):
        return Path(os.environ["nnUNet_results"], self.name, f"nnUNetTrainer{name}__{plans}__{configuration}")


def write_scan(array, path, spacing):
    path.parent.mkdir(parents=True, exist_ok=True)
    scan = sitk.GetImageFromArray(array)
    scan.SetSpacing(spacing)
    sitk.WriteImage(scan, path)


def describe(dataset, **description):
    description["numTraining"] = len(list((dataset.raw / "labelsTr").iterdir()))
    (dataset.raw / "dataset.json").write_text(json.dumps(description))


def create_ct(dataset):
    """One channel, with left and right kidneys."""
    write_dataset(dataset.raw, training=5, test=1, shape=(16, 24, 32))
    dataset.prepare(["2d", "3d_fullres"])


def create_regions(dataset):
    """As BraTS: several channels, nested regions and a non-zero mask. Also thick slices and the ignore label."""
    rng = np.random.default_rng(0)
    for index in range(5):
        image, labels = phantom(rng, (6, 40, 40))
        labels[2, :, :10] = 4
        for channel in range(2):
            scan = np.pad(np.where(image > -500, image * (channel + 1) + 1000, 0), [(0, 0), (8, 8), (8, 8)])
            write_scan(scan.astype(np.float32), dataset.raw / f"imagesTr/c{index}_000{channel}.nrrd", (1, 1, 5))
        write_scan(np.pad(labels, [(0, 0), (8, 8), (8, 8)]), dataset.raw / f"labelsTr/c{index}.nrrd", (1, 1, 5))
    describe(
        dataset,
        channel_names={"0": "T1", "1": "T2"},
        labels={"background": 0, "whole": [1, 2, 3], "core": [2, 3], "enhancing": 3, "ignore": 4},
        regions_class_order=[1, 2, 3],
        file_ending=".nrrd",
    )
    dataset.prepare(["3d_fullres"])


def create_rasters(dataset):
    rng = np.random.default_rng(0)
    for index in range(5):
        image, labels = (volume[4] for volume in phantom(rng, (9, 37, 45)))
        rgb = np.stack([np.clip(image + 100 * channel, 0, 255) for channel in range(3)], axis=-1).astype(np.uint8)
        (dataset.raw / "imagesTr").mkdir(parents=True, exist_ok=True)
        sitk.WriteImage(sitk.GetImageFromArray(rgb, isVector=True), dataset.raw / f"imagesTr/p{index}_0000.png")
        write_scan(labels, dataset.raw / f"labelsTr/p{index}.png", (1, 1))
    describe(
        dataset,
        channel_names={"0": "R", "1": "G", "2": "B"},
        labels={"background": 0, "liver": 1, "kidney R": 2, "kidney L": 3},
        file_ending=".png",
    )
    dataset.prepare(["2d"])


def store_as(path, orientation, target=None):
    """Rewrite a scan with its axes in another order. The code is ITK's, which agrees with nibabel's."""
    sitk.WriteImage(sitk.DICOMOrient(sitk.ReadImage(path), orientation), target or path)


def read_as_lps(path):
    """Return the voxels in the orientation of the generated scans."""
    return sitk.GetArrayFromImage(sitk.DICOMOrient(sitk.ReadImage(path), "LPS"))


def get_groups(patients):
    """Return the sets of cases that share a patient."""
    return {frozenset(case for case in patients if patients[case] == patient) for patient in patients.values()}
