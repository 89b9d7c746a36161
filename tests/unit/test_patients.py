"""The grouping of cases by patient."""

import numpy as np
import pytest

from datasets import get_groups
from nnunetv2_msr.datasets.patients import find_patients, guess_patients
from nnunetv2_msr.images.copies import hash_voxels

SURNAMES = ("abel", "baker", "cole", "diaz", "evans", "fox", "gray", "hill")


@pytest.mark.parametrize("scan_count", [2, 12])
@pytest.mark.parametrize(
    "template",
    [
        "patient{patient:03}_frame{scan:02}",
        "site{site}_patient{patient:03}_frame{scan:02}",
        "center_{site}_case{patient}_{scan}",
        "frame{scan}_P{patient}",
        "{scan}_Subject-{patient}",
        "sub-A{patient:02}_ses-{scan}_T1w",
        "P{patient:03}V{scan}",
        "case{patient:02}{letter}",
        "{patient}_2020{scan:04}",
        "BraTS-GLI-{patient:05}-{scan:03}",
        "LUNG1-{patient:03}_{scan}",
        "A{patient}D0Q7_{letter}",
        "PETCT_0a{patient}f3deaf_{scan}",
        "{surname}_slice{scan}",
        "{surname}_{scan}",
        "{surname}12_{scan}",
    ],
)
def test_the_scans_of_a_patient_are_grouped(template, scan_count):
    expected = {
        template.format(patient=index, site=index % 2, surname=surname, scan=scan, letter=chr(97 + scan)): surname
        for index, surname in enumerate(SURNAMES)
        for scan in range(scan_count)
    }
    assert get_groups(guess_patients(list(expected))) == get_groups(expected)


@pytest.mark.parametrize("case_count", [5, 200])
@pytest.mark.parametrize(
    "templates",
    [
        "{}",
        "case_{:03}",
        "pt_{}",
        "frame_{}",
        "patch_{}",
        "liver_{} lung_{}",
        "BraTS2021_{:05}",
        "BraTS20_Training_{:03}",
        "BraTS-GLI-{:05}-000 BraTS-MEN-{:05}-000",
        "BraTS19_2013_{}_1 BraTS19_TCIA01_{}_1 BraTS19_TCIA02_{}_1",
        "FLARE22_Tr_{:04}",
        "site1_{} site2_{}",
        "site_1_{} site_2_{}",
        "siteA_patient{} siteB_patient{}",
        "1.3.6.1.4.1.14519.{}",
        "3fa{:05x}",
    ],
)
def test_independent_cases_are_not_grouped(templates, case_count):
    cases = [template.format(index) for template in templates.split() for index in range(case_count)]
    assert len(set(guess_patients(cases).values())) == len(cases)


def test_recorded_patients_cover_new_cases_and_an_entry_equal_to_its_case_is_ignored():
    recorded = {"p1_a": "p1_a", "p1_b": "p1_b", "p2_a": "x", "p3_a": "x", "p4_a": "y", "p4_b": "z"}
    expected = [("p1_a", "p1_b"), ("p2_a", "p2_b", "p3_a"), ("p4_a",), ("p4_b",)]
    assert get_groups(find_patients([*recorded, "p2_b"], None, recorded)) == set(map(frozenset, expected))


def test_blank_channels_and_shifted_shapes_are_not_copies():
    blank, square = np.zeros((2, 3, 8, 8))
    square[1, 1:3, 1:3] = 1
    assert hash_voxels([blank]) is None
    assert hash_voxels([blank, square]) == hash_voxels([square.T[::-1]]) != hash_voxels([np.roll(square, 1, 2)])
