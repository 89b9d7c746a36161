"""Tiny scans and masks for the tests of `predict`, and readers of its output directory."""

import numpy as np
import pytest
from nnunetv2.ensembling.ensemble import merge_files
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from datasets import (
    read_array,
    read_csv,
    read_json,
    write_scan,
)

SPACING, VOXEL_ML, SHAPE = (6, 6, 8), 0.288, (4, 8, 8)


OPTIONS = {"device": "cpu", "mirror": False, "orientation": "LPS", "check_intensities": False, "precision": "float32"}


def shrink_network(plans):
    configuration = plans["configurations"]["3d_fullres"]
    configuration["patch_size"] = list(SHAPE)
    options = configuration["architecture"]["arch_kwargs"]
    options |= {name: options[name][:2] for name in ("features_per_stage", "kernel_sizes", "strides")}
    options |= {"n_stages": 2, "n_conv_per_stage": [1, 1], "n_conv_per_stage_decoder": [1]}


def create_voxels(seed, shape=SHAPE):
    return np.random.default_rng(seed).integers(-200, 300, shape, np.int16)


def write_random_scan(file, seed, shape=SHAPE):
    write_scan(create_voxels(seed, shape), file, SPACING)


def write_mask(file, liver_voxel_count):
    write_scan((np.arange(np.prod(SHAPE)) < liver_voxel_count).astype(np.uint8).reshape(SHAPE), file, SPACING)


def read_rows(directory, name="predictions.csv"):
    return {row["case"]: row for row in read_csv(directory / name)}


def read_files(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def assert_volumes_match_masks(directory, rows):
    for row in rows:
        if row["mask"]:
            expected = (read_array(directory / row["mask"]) == 1).sum() * VOXEL_ML
            assert float(row["liver_ml"]) == pytest.approx(expected), row


def get_statuses(results):
    return {result.case: result.status for result in results}


def run_stock_ensemble(directory, case, extension):
    plans = PlansManager(read_json(directory / "plans.json"))
    labels = plans.get_label_manager(read_json(directory / "dataset.json"))
    merge_files(
        [str(directory / f"{case}.npz")],
        str(directory / "merged"),
        extension,
        plans.image_reader_writer_class(),
        labels,
    )
    return directory / f"merged{extension}"
