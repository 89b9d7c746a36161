"""Siemens mosaics, which store the slices of a volume as the tiles of one image."""

import warnings

import numpy as np
import pydicom

from nnunetv2_msr.images.formats.dicom.datasets import MissingGeometryError, get_number


def locate_tiles(dataset: pydicom.Dataset) -> tuple[tuple[int, int], list[tuple[tuple[int, int], np.ndarray]]]:
    """Return the shape of a tile, and each tile's first row and column in the image and its LPS position."""
    with warnings.catch_warnings(action="ignore"):  # nibabel.nicom warns on import
        from nibabel.nicom import csareader, dicomwrappers

    try:
        csa_header = csareader.get_csa_header(dataset)
    except csareader.CSAError:
        csa_header = None
    # The tiles may run along or against the normal of the image plane, and only this header says which.
    if not (csa_header and csareader.get_n_mosaic(csa_header)) or csareader.get_slice_normal(csa_header) is None:
        raise MissingGeometryError(
            "is a Siemens mosaic without the private CSA header that states the count and order of its slices. "
            "Export it with its private tags"
        )
    step = abs(get_number(dataset, "SpacingBetweenSlices", 0)) or get_number(dataset, "SliceThickness", 0)
    if step <= 0:
        raise MissingGeometryError("is a Siemens mosaic without SpacingBetweenSlices or SliceThickness")
    mosaic = dicomwrappers.MosaicWrapper(dataset, csa_header)
    row_count, column_count, tile_count = mosaic.image_shape
    if dataset.Rows % mosaic.mosaic_size or dataset.Columns % mosaic.mosaic_size:
        raise MissingGeometryError(f"is a Siemens mosaic whose size does not divide into its {tile_count} slices")
    tiles = []
    for index in range(tile_count):
        row, column = divmod(index, mosaic.mosaic_size)
        position = mosaic.image_position + index * step * mosaic.slice_normal
        tiles.append(((row * row_count, column * column_count), position))
    return (row_count, column_count), tiles
