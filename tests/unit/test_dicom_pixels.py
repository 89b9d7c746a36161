"""DICOM pixel values, in every transfer syntax."""

import os

import imagecodecs
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid
from pydicom.encaps import encapsulate

import dicoms
from mask_files import open_only_scan
from nnunetv2_msr import UserError
from nnunetv2_msr.images.grid import describe_grid_difference

VOLUME = np.random.default_rng(0).integers(-1000, 1000, (2, 33, 35)).astype(np.int16)
ENCODERS = {
    uid.JPEGLosslessSV1: lambda pixels, bits: imagecodecs.jpeg8_encode(pixels, lossless=True, bitspersample=bits),
    uid.JPEGLossless: lambda pixels, bits: imagecodecs.jpeg8_encode(
        pixels, lossless=True, predictor=6, bitspersample=bits
    ),
    uid.JPEGLSLossless: lambda pixels, bits: imagecodecs.jpegls_encode(pixels),
    uid.JPEG2000Lossless: lambda pixels, bits: imagecodecs.jpeg2k_encode(pixels, codecformat="j2k", bitspersample=bits),
    uid.HTJ2KLossless: lambda pixels, bits: imagecodecs.htj2k_encode(pixels, reversible=True),
}
NATIVE_SYNTAXES = [uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian, uid.ExplicitVRBigEndian]


def write_encoded_series(directory, syntax, bits=16, is_signed=True):
    files = dicoms.write_series(VOLUME, directory, RescaleIntercept=0 if is_signed else -2000)
    for file, pixels in zip(files, VOLUME, strict=True):
        dataset = pydicom.dcmread(file)
        stored = pixels if is_signed else (pixels + 2000).astype(np.uint16)
        dataset.set_pixel_data(stored, "MONOCHROME2", bits)
        if syntax == uid.RLELossless:
            dataset.compress(syntax)
        elif syntax in ENCODERS:
            dataset.PixelData = encapsulate(
                [ENCODERS[syntax](stored.view(np.uint16) & (2**bits - 1), bits)], fragments_per_frame=2
            )
            dataset["PixelData"].VR, dataset["PixelData"].is_undefined_length = "OB", True
        elif syntax == uid.ExplicitVRBigEndian:
            dataset.PixelData = stored.byteswap().tobytes()
        dataset.file_meta.TransferSyntaxUID = syntax
        pydicom.dcmwrite(file, dataset)
    return files


@pytest.mark.parametrize(
    ("syntax", "bits", "is_signed"),
    [
        *((syntax, 16, True) for syntax in [*ENCODERS, *NATIVE_SYNTAXES, uid.RLELossless]),
        *((syntax, 12, sign) for syntax in (uid.JPEGLosslessSV1, uid.JPEG2000Lossless) for sign in (False, True)),
    ],
)
@pytest.mark.filterwarnings("ignore:End of file")
def test_transfer_syntaxes(tmp_path, syntax, bits, is_signed):
    files = write_encoded_series(tmp_path / "ct", syntax, bits, is_signed)
    np.testing.assert_array_equal(open_only_scan(tmp_path).read()[0], VOLUME)
    os.truncate(files[-1], files[-1].stat().st_size - 100)
    with pytest.raises(UserError, match="damaged"):
        open_only_scan(tmp_path).read()


def test_an_unsupported_transfer_syntax_is_named(tmp_path):
    for file in write_encoded_series(tmp_path / "ct", uid.JPEGLSLossless):
        dataset = pydicom.dcmread(file)
        dataset.file_meta.TransferSyntaxUID = uid.MPEG2MPML
        dataset.save_as(file)
    with pytest.raises(UserError, match="unsupported transfer syntax MPEG2"):
        open_only_scan(tmp_path).read()


def test_files_without_preamble_and_extension(tmp_path):
    for file in dicoms.write_series(VOLUME, tmp_path / "ct"):
        pydicom.Dataset(pydicom.dcmread(file)).save_as(file, implicit_vr=True)
        assert b"DICM" not in file.read_bytes()[:132]
    np.testing.assert_array_equal(open_only_scan(tmp_path).read()[0], VOLUME)


@pytest.mark.parametrize("tags", [{"PhotometricInterpretation": "MONOCHROME1"}, {"SpacingBetweenSlices": 0}])
def test_tags_that_do_not_change_the_values(tmp_path, tags):
    dicoms.write_series(VOLUME, tmp_path / "mr", SOPClassUID=uid.MRImageStorage, **tags)
    np.testing.assert_array_equal(open_only_scan(tmp_path).read()[0], VOLUME)


def test_each_slice_and_frame_has_its_own_rescale(tmp_path):
    slopes = [0.5, 40]
    dicoms.write_enhanced(VOLUME, tmp_path / "enhanced/pet", slopes=slopes)
    tags = [{"RescaleSlope": slope, "RescaleIntercept": -2000 * slope} for slope in slopes]
    dicoms.write_series(VOLUME, tmp_path / "classic", get_tags=tags.__getitem__)
    for name in ("enhanced", "classic"):
        np.testing.assert_array_equal(open_only_scan(tmp_path / name).read()[0].T, VOLUME.T * slopes)


def test_a_real_series_equals_gdcm_and_lies_on_the_grid_of_its_mask(shared):
    directory = shared / "data/ct_examples"
    scan = open_only_scan(directory / "example_ct_dicom")
    files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory / "example_ct_dicom"))
    assert np.array_equal(scan.read()[0], sitk.GetArrayFromImage(sitk.ReadImage(files)))
    assert describe_grid_difference(open_only_scan(directory / "example_seg_dicom.nii.gz").grid, scan.grid) is None
