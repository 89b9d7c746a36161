"""DICOM series, written as scanners and archives export them."""

import struct

import numpy as np
import pydicom
from pydicom import uid
from scipy.spatial.transform import Rotation

PATIENT = "Secret^Patient"
AXIAL = [1, 0, 0, 0, 1, 0]
OBLIQUE = Rotation.from_euler("xyz", [100, 20, 190], degrees=True).as_matrix().round(6)
# The options of a series of ten slices.
SERIES_GEOMETRIES = {
    "axial": {},
    "oblique": {
        "positions": np.outer(np.arange(10) * -8, OBLIQUE[2]),
        "ImageOrientationPatient": OBLIQUE[:2].ravel().tolist(),
    },
    "tilted": {"tilt": -2.2},
    "uneven": {
        "positions": [(0, z / 3.3, z) for z in (0, 4, 8, 12, 16, 22, 30, 38, 46, 54)],
        "get_tags": lambda z: {"SliceThickness": 4 if z < 5 else 8},
    },
}


def create_item(**values):
    item = pydicom.Dataset()
    item.update(values)
    return item


def write_image(file, pixels, **tags):
    """Store `pixels + 2000` as 16-bit CT. A tag whose value is None is omitted."""
    dataset = create_item(SOPClassUID=uid.CTImageStorage, Modality="CT", PatientName=PATIENT, PatientID=PATIENT)
    dataset.set_pixel_data((pixels + 2000).astype(np.uint16), "MONOCHROME2", 16)
    dataset.update({"SeriesDescription": PATIENT} | {key: value for key, value in tags.items() if value is not None})
    file.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(file, enforce_file_format=True)
    return file


def write_series(volume, directory, *, prefix="IM", tilt=0.0, positions=None, get_tags=lambda z: {}, **tags):
    """An axial series of 6x6x8 mm voxels, whose names and numbers are shuffled. Return its files in slice order.

    `tilt` is the shift in y for each slice, in mm. `get_tags` returns further tags for the slice at `z`.
    """
    geometry = {"ImageOrientationPatient": AXIAL, "PixelSpacing": [6, 6]}
    tags = {"SeriesInstanceUID": uid.generate_uid(), "RescaleSlope": 1, "RescaleIntercept": -2000, **geometry, **tags}
    files = []
    for z, number in enumerate(np.random.default_rng(0).permutation(len(volume)).tolist()):
        position = [0, tilt * z, 8 * z] if positions is None else np.round(positions[z], 5).tolist()
        slice_tags = {"InstanceNumber": number, "ImagePositionPatient": position} | tags | get_tags(z)
        files.append(write_image(directory / f"{prefix}{number}", volume[z], **slice_tags))
    return files


def write_enhanced(volume, file, *, slopes=None, **tags):
    """All slices in one file, from the last to the first. With `slopes`, each frame has its own rescale."""
    shared = create_item(
        PlaneOrientationSequence=[create_item(ImageOrientationPatient=AXIAL)],
        PixelMeasuresSequence=[create_item(PixelSpacing=[6, 6], SliceThickness=8, SpacingBetweenSlices=0)],
    )
    frames = [
        create_item(PlanePositionSequence=[create_item(ImagePositionPatient=[0, 0, 8 * z])]) for z in range(len(volume))
    ]
    for group, slope in [(shared, 1)] if slopes is None else zip(frames, slopes, strict=True):
        group.PixelValueTransformationSequence = [create_item(RescaleSlope=slope, RescaleIntercept=-2000 * slope)]
    groups = {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": frames[::-1]}
    tags = {"SOPClassUID": uid.EnhancedCTImageStorage, "SeriesInstanceUID": uid.generate_uid()} | groups | tags
    return write_image(file, volume[::-1], **tags)


def _encode_csa_header(fields):
    content = struct.pack("<4s4s2I", b"SV10", b"\4\3\2\1", len(fields), 77)
    for name, (vr, values) in fields.items():
        content += struct.pack("<64si4s3i", name.encode(), len(values), vr.encode(), 0, len(values), 77)
        for value in values:
            content += struct.pack("<4i8s", 8, 8, 77, 8, str(value).encode())
    return content


def write_mosaic(volume, file, *, normal=(0, 0, 1), **tags):
    """A Siemens mosaic whose first voxel is at the origin. Without `normal`, it has no CSA header."""
    side, (row_count, column_count) = int(np.ceil(np.sqrt(len(volume)))), volume.shape[1:]
    tiles = np.pad(volume, [(0, side**2 - len(volume)), (0, 0), (0, 0)]).reshape(side, side, row_count, column_count)
    # Siemens states the position of an image of the whole mosaic's size, centered on the first slice.
    position = [-3 * (side - 1) * column_count, -3 * (side - 1) * row_count, 0]
    tags |= {"SOPClassUID": uid.MRImageStorage, "ImageType": ["ORIGINAL", "PRIMARY", "M", "MOSAIC"]}
    tags |= {"ImageOrientationPatient": AXIAL, "ImagePositionPatient": position, "PixelSpacing": [6, 6]}
    write_image(file, np.block(list(map(list, tiles))), SpacingBetweenSlices=8, RescaleIntercept=-2000, **tags)
    if normal:
        dataset = pydicom.dcmread(file)
        fields = {"NumberOfImagesInMosaic": ("US", [len(volume)]), "SliceNormalVector": ("FD", normal)}
        dataset.private_block(0x29, "SIEMENS CSA HEADER", create=True).add_new(0x10, "OB", _encode_csa_header(fields))
        dataset.save_as(file)


def write_extras(directory):
    """Three files that are DICOM and no scan."""
    pixels = np.zeros((2, 8, 8))
    write_series(pixels, directory, prefix="SCOUT", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_image(directory / "dose.dcm", pixels[0], SOPClassUID=uid.SecondaryCaptureImageStorage)
