"""Readers of DICOM-SEG and RTSTRUCT that share no code with the package, and the conformance check."""

import shutil
import subprocess

import highdicom
import numpy as np
import pydicom
import pytest
from skimage.draw import polygon2mask


def get_plane(image):
    """Return the steps along a row and down a column, in LPS mm."""
    return np.reshape(image.ImageOrientationPatient, (2, 3)) * np.array(image.PixelSpacing)[::-1, None]


def read_seg(file, images):
    """Return each segment's mask on `images` by name, after checking each frame's position against its reference."""
    seg, by_uid = highdicom.seg.segread(file), {image.SOPInstanceUID: image for image in images}
    for frame in seg.PerFrameFunctionalGroupsSequence:
        image = by_uid[frame.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID]
        assert np.allclose(frame.PlanePositionSequence[0].ImagePositionPatient, image.ImagePositionPatient)
        shared = seg.SharedFunctionalGroupsSequence[0]
        measures = (frame.get("PixelMeasuresSequence") or shared.PixelMeasuresSequence)[0]
        assert np.allclose(measures.PixelSpacing, image.PixelSpacing)
        cosines = shared.PlaneOrientationSequence[0].ImageOrientationPatient
        assert np.allclose(cosines, image.ImageOrientationPatient, atol=1e-5)
    pixels = seg.get_pixels_by_source_instance(list(by_uid), assert_missing_frames_are_empty=True)
    return {item.SegmentLabel: pixels[..., index] > 0 for index, item in enumerate(seg.SegmentSequence)}


def read_rtstruct(file, images):
    """Return each ROI's mask on `images` by name, as the union of its contours."""
    dataset, masks = pydicom.dcmread(file), {}
    indices = {image.SOPInstanceUID: index for index, image in enumerate(images)}
    for roi, item in zip(dataset.StructureSetROISequence, dataset.ROIContourSequence, strict=True):
        mask = masks[roi.ROIName] = np.zeros((len(images), images[0].Rows, images[0].Columns), bool)
        for contour in item.get("ContourSequence", ()):
            index = indices[contour.ContourImageSequence[0].ReferencedSOPInstanceUID]
            offsets = np.reshape(contour.ContourData, (-1, 3)) - images[index].ImagePositionPatient
            pixels = offsets @ np.linalg.pinv(plane := get_plane(images[index]))
            assert np.abs(pixels @ plane - offsets).max() < 1e-3
            mask[index] |= polygon2mask(mask.shape[1:], pixels[:, ::-1])
    return masks


def find_conformance_errors(file):
    if not shutil.which("dciodvfy"):
        pytest.skip("dciodvfy, of Debian's dicom3tools, is not installed")
    report = subprocess.run(["dciodvfy", file], capture_output=True, text=True, errors="replace").stderr.splitlines()
    assert {"Segmentation", "RTStructureSet"} & {*report}, report
    return [line for line in report if "Error" in line]
