"""TIFF files: 2D images, and 3D stacks with nnU-Net's spacing file."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta
from PIL import Image

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.formats.raster import TIFF_EXTENSIONS, RasterScan, parse_exif_orientation
from nnunetv2_msr.images.grid import Grid
from nnunetv2_msr.utils.files import read_json, write_json
from nnunetv2_msr.utils.settings import Positive, parse_value

Spacing = Annotated[tuple[Positive, ...], Meta(min_length=3, max_length=3)]
CHANNEL_AXES = "CS"  # in tifffile's codes
MAX_COLOR_CHANNELS = 4
LOSSY_COMPRESSION = re.compile("JPEG|JP2|WEBP")  # in tifffile's names; some of these also have a lossless mode
PILLOW_MODES = {("SEPARATED", 4): "CMYK", ("YCBCR", 3): "YCbCr"}  # by photometric interpretation and sample count


@contextmanager
def _open_series(file: Path, name: str) -> Iterator[Any]:
    """Yield the file's one image at full resolution, without thumbnails."""
    import tifffile  # slow to import

    with tifffile.TiffFile(file, _multifile=False) as tiff:
        _check_page_chain(tiff)
        if len(tiff.series) == 1 and not tiff.is_ome:
            yield tiff.series[0]
            return
        first = tiff.series[0]
        has_absent_pages = tiff.is_ome and any(page is None for series in tiff.series for page in series.pages)
        similar = [series for series in tiff.series if 2 * series.size > first.size and not series.keyframe.is_reduced]
        if len(similar) <= 1 and not has_absent_pages:
            yield first
            return
        if not has_absent_pages and (tiff.is_ome or any(one.shape != first.keyframe.shape for one in similar)):
            raise UserError(f"{name} holds {len(similar)} separate images. Save each in a file of its own.")
    # The slices were appended one at a time, or the OME metadata also describes other files.
    with tifffile.TiffFile(file, is_shaped=False, is_ome=False, is_mmstack=False) as tiff:
        yield tiff.series[0]


def _check_page_chain(tiff: Any) -> None:
    """Raise EOFError if the file ends before its last page. tifffile only logs that, and returns the other pages."""
    if not len(tiff.pages):
        raise EOFError("it has no pages")
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    if tiff.filehandle.read(tiff.tiff.offsetsize) != bytes(tiff.tiff.offsetsize):  # the last page's link is null
        raise EOFError("it is truncated")
    # ImageJ saves a large stack as one page, followed by the other slices' samples.
    page, size = tiff.pages.first, tiff.filehandle.size
    slice_count = (tiff.imagej_metadata or {}).get("images", 1)
    if page.is_contiguous and len(tiff.pages) == 1 and 2 <= (size - page.dataoffsets[0]) / page.nbytes < slice_count:
        raise EOFError("it is truncated")


def _check_codec(page: Any, name: str) -> None:
    import tifffile

    if page.compression not in tifffile.TIFF.DECOMPRESSORS or page.dtype is None:
        raise UserError(
            f"{name} has {page.bitspersample}-bit samples with the TIFF compression {int(page.compression)}, which is "
            "not supported. Save it with LZW or Deflate."
        )


def _find_spacing_file(file: Path) -> tuple[Path, tuple[float, ...]] | None:
    """Return the path and spacing of NAME.json, or else of nnU-Net's CASE.json for the channel CASE_0000.tif."""
    for stem in (file.stem, re.sub(r"_\d{4}$", "", file.stem)):
        candidate = file.with_name(f"{stem}.json")
        if candidate.exists() or candidate.is_symlink():
            content = read_json(candidate)
            if isinstance(content, dict) and "spacing" in content:
                return candidate, parse_value(content["spacing"], Spacing, f'"spacing" (z, y, x) in {candidate}')
    return None


class TiffScan(RasterScan):
    """A 2D or 3D TIFF file. As in nnU-Net, samples are read as stored, and resolution tags are ignored."""

    def __init__(self, file: Path, name: str, extension: str, *, is_mask: bool, expects_volume: bool) -> None:
        with _open_series(file, name) as series:
            page = series.keyframe
            _check_codec(page, name)
            self.stored_shape, axes, is_shaped = series.shape, series.axes, series.kind == "shaped"
            self.is_lossy = bool(LOSSY_COMPRESSION.search(page.compression.name))
            self.stored_orientation = parse_exif_orientation(page.tags.valueof("Orientation"))
            photometric = getattr(page.photometric, "name", "")
            self.colormap = page.colormap if photometric == "PALETTE" and not is_mask else None
            self.pillow_mode = None if self.is_lossy else PILLOW_MODES.get((photometric, page.samplesperpixel))
            if "LAB" in photometric or (self.pillow_mode and series.dtype != np.uint8):
                raise UserError(f"{name} has the color space {photometric}, which is not supported. Save it as RGB.")
        self.file, self.name, self.extension, self.uses_colormap = file, name, extension, False
        self.plane_axes = [axes.index("Y"), axes.index("X")]
        # tifffile labels the slices of an array as channels, or as planar RGB if there are three or four.
        may_be_slices = (axes == "CYX" or (is_shaped and axes == "SYX")) and not self.pillow_mode
        candidates = [index for index in range(self.plane_axes[0]) if may_be_slices or axes[index] not in CHANNEL_AXES]
        sidecar = _find_spacing_file(file) if candidates else None
        self.data_files = (sidecar[0],) if sidecar else ()
        self.spacing = sidecar[1] if sidecar else None
        # Z is the depth, or else the innermost axis. As in 4D NIfTI, the other axes are channels.
        depth_axis = max(candidates, key=lambda i: (self.stored_shape[i] > 1, axes[i] == "Z", i), default=None)
        if depth_axis is not None and not sidecar:
            depth = self.stored_shape[depth_axis]
            is_2d = depth == 1 or (may_be_slices and depth <= MAX_COLOR_CHANNELS and not expects_volume)
            depth_axis = None if is_2d else depth_axis
        self._select_axes(depth_axis)

    def _select_axes(self, depth_axis: int | None) -> None:
        self.spatial_axes = self.plane_axes if depth_axis is None else [depth_axis, *self.plane_axes]
        shape = (1, *(self.stored_shape[axis] for axis in self.spatial_axes))[-3:]
        grid = Grid(shape, self.spacing, is_2d=depth_axis is None)
        self.exif_orientation = self.stored_orientation if grid.is_2d else 1  # stack viewers ignore the tag
        channels = 3 if self.pillow_mode else math.prod(self.stored_shape) // math.prod(shape)
        super().__init__(self.file, self.name, self.extension, grid, channels, TIFF_EXTENSIONS)

    def interpret_channels(self, channel_count: int) -> None:
        if self.channels > 1:
            return
        if self.colormap is not None and self.grid.is_2d:
            # The indices are intensities under a lookup table, unless the palette lists gray values out of order.
            is_gray, steps = (self.colormap == self.colormap[0]).all(), np.diff(self.colormap[0].astype(int))
            self.uses_colormap = channel_count == 3 or bool(is_gray and not ((steps > 0).all() or (steps < 0).all()))
        elif channel_count > 1 and len(self.stored_shape) == 3 and self.spacing is None and not self.grid.is_2d:
            for channel_axis, plane_axes in ((0, [1, 2]), (2, [0, 1])):
                if (size := self.stored_shape[channel_axis]) == channel_count or (size, channel_count) == (4, 3):
                    self.plane_axes = plane_axes
                    self._select_axes(None)
                    return

    def _read_stored(self) -> np.ndarray:
        with _open_series(self.file, self.name) as series:
            size = series.parent.filehandle.size
            for page in [] if series.dataoffset else series.pages:  # tifffile would fill what is absent with zeros
                if page is None or max(np.add(page.dataoffsets, page.databytecounts)) > size:
                    raise EOFError("it is truncated")
            samples = series.asarray(maxworkers=1).reshape(self.stored_shape)
        axis_count = len(self.spatial_axes)
        samples = np.moveaxis(samples, self.spatial_axes, range(-axis_count, 0))
        samples = samples.reshape(-1, *(1, *samples.shape[-axis_count:])[-3:])
        if self.uses_colormap and self.colormap is not None:
            colors = self.colormap >> 8 if self.colormap.max() > 255 else self.colormap
            return colors.astype(np.uint8)[:, samples[0].astype(np.uint16)]
        if self.pillow_mode:
            bands = [Image.fromarray(band.reshape(-1, band.shape[-1])) for band in samples]
            rgb = np.asarray(Image.merge(self.pillow_mode, bands).convert("RGB"))
            return np.moveaxis(rgb, -1, 0).reshape(3, *samples.shape[1:])
        return samples

    def write_mask(self, mask: np.ndarray, file: Path) -> None:
        super().write_mask(mask, file)
        if self.spacing:
            write_json(file.with_suffix(".json"), {"spacing": self.spacing})
