"""The file formats that a model accepts, given its reader and the dimensionality of its training set."""

from functools import partial

from nnunetv2_msr.images.readers.orienting import ORIENTABLE_READERS, get_main_orientation
from nnunetv2_msr.images.readers.scans import ReaderScan
from nnunetv2_msr.images.sources import RASTER_MASKS, RASTERS, VOLUMES, Formats
from nnunetv2_msr.model.context import ModelContext

RASTER_READER, TIFF_READER = "NaturalImage2DIO", "Tiff3DIO"
FLAT_SPACING_RATIO = 999  # nnU-Net's readers give a 2D image this slice spacing


def has_orientable_reader(context: ModelContext) -> bool:
    return context.reader_name in ORIENTABLE_READERS or get_main_orientation(context.reader_name) is not None


def has_2d_images(context: ModelContext) -> bool:
    """Return whether the training set consists of 2D images, rather than volumes."""
    plans = context.plans
    spacing = plans.original_median_spacing_after_transp
    return plans.original_median_shape_after_transp[0] == 1 and spacing[0] >= 0.9 * FLAT_SPACING_RATIO * spacing[1]


def get_formats(context: ModelContext, *, masks: bool = False) -> Formats:
    """Return the readers of scans, or of `masks`, by extension. Raster images count only if the training set is 2D."""
    if has_orientable_reader(context) or context.reader_name in (RASTER_READER, TIFF_READER):
        return {**VOLUMES, **(RASTER_MASKS if masks else RASTERS)} if has_2d_images(context) else VOLUMES
    reader = context.plans.image_reader_writer_class()
    if masks:
        reader.read_images = lambda files: reader.read_seg(files[0])
    extensions = [context.dataset["file_ending"], *getattr(reader, "supported_file_endings", ())]
    return dict.fromkeys(map(str.lower, extensions), partial(ReaderScan, reader=reader))
