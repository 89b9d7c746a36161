import numpy as np
import pytest
import torch

import stock_models
from datasets import (
    read_array,
    write_scan,
)
from nnunetv2_msr import Predictor
from predictions import (
    OPTIONS,
    SPACING,
    shrink_network,
)


@pytest.fixture(scope="module")
def predictor(stock_model):
    return Predictor(stock_model, device="cpu")


@pytest.fixture(scope="module")
def scan(ct):
    return read_array(ct.raw / "imagesTs/case_005_0000.nii.gz")


@pytest.fixture(scope="module")
def expected(ct, predictor, scan):
    mask = predictor.predict_array(scan, spacing=SPACING[::-1], orientation="LPS")
    assert np.mean(mask == read_array(ct.raw / "labelsTs/case_005.nii.gz")) > 0.95
    assert mask.any()
    return mask


@pytest.fixture
def scans(tmp_path, scan):
    write_scan(scan, tmp_path / "scans/a.nii.gz", SPACING)
    return tmp_path / "scans"


@pytest.fixture(scope="module")
def create_predictor(ct, tmp_path_factory):
    def create(seed, **description):
        torch.manual_seed(seed)
        directory = tmp_path_factory.mktemp("model")
        return Predictor(
            stock_models.untrained(ct, "3d_fullres", directory, edit=shrink_network, **description), **OPTIONS
        )

    return create


@pytest.fixture(scope="module")
def predictors(create_predictor):
    """Two models with the same labels. Their dataset.json files differ."""
    return [create_predictor(seed, release=seed) for seed in range(2)]


@pytest.fixture
def masks(tmp_path):
    return tmp_path / "masks"


@pytest.fixture
def predict(predictors, tmp_path, masks):
    def run_prediction(source="scans", model=0, **options):
        results = predictors[model].predict_folder(tmp_path / source, masks, **options)
        return {result.case: result.status for result in results}

    return run_prediction
