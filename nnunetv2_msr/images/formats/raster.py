"""Raster images as viewers display them. PNG, BMP and JPEG are read here, and TIFF in `tiff`."""

import struct
import threading
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, PngImagePlugin
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.WebPImagePlugin import WebPImageFile

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.formats.signatures import read_prefix
from nnunetv2_msr.images.grid import Grid
from nnunetv2_msr.images.scans import Scan

TIFF_EXTENSIONS = (".tif", ".tiff")
RASTER_EXTENSIONS = (".png", ".bmp", *TIFF_EXTENSIONS, ".jpg", ".jpeg")
PILLOW_CLASSES: dict[str, type[ImageFile.ImageFile]] = {
    "PNG": PngImagePlugin.PngImageFile,
    "BMP": BmpImageFile,
    "JPEG": JpegImageFile,
    "GIF": GifImageFile,
    "WebP": WebPImageFile,
}
PILLOW_PIXEL_LIMIT = Image.MAX_IMAGE_PIXELS  # read once, because _lift_pillow_limit changes it in other threads
PILLOW_LIMIT_LOCK = threading.Lock()
PNG_BIT_DEPTH_OFFSET, PNG_COLOR_TYPE_OFFSET = 24, 25
PNG_CHANNEL_COUNTS = {2: 3, 4: 2, 6: 4}  # by color type, where there are several
SOURCE_ORIENTATION_KEY = "SourceExifOrientation"  # a text chunk in the mask of a rotated JPEG
# By EXIF orientation: whether stored pixels are transposed for display, and the steps along rows and columns after it.
EXIF_TRANSFORMS = {
    1: (False, 1, 1),
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


def to_display_layout(pixels: np.ndarray, exif_orientation: int) -> np.ndarray:
    is_transposed, row_step, column_step = EXIF_TRANSFORMS[exif_orientation]
    return (pixels.swapaxes(-1, -2) if is_transposed else pixels)[..., ::row_step, ::column_step]


def to_stored_layout(pixels: np.ndarray, exif_orientation: int) -> np.ndarray:
    return to_display_layout(pixels, {6: 8, 8: 6}.get(exif_orientation, exif_orientation))


def parse_exif_orientation(value: object) -> int:
    """Return the EXIF orientation code. An invalid `value` gives 1, as in viewers."""
    return next((code for code in EXIF_TRANSFORMS if value in (code, str(code))), 1)


def _read_exif_orientation(image: Image.Image) -> int:
    """Like viewers, ignore EXIF data that is malformed or follows a PNG's pixels, which would need decoding."""
    with suppress(SyntaxError, ValueError, struct.error):
        return parse_exif_orientation(Image.Image.getexif(image).get(ExifTags.Base.Orientation))
    return 1


def convert_color_channels(voxels: np.ndarray, channel_count: int) -> np.ndarray:
    """Drop an opaque alpha channel, and convert between grayscale and RGB, where that is lossless.

    Image editors make the reverse changes.
    """
    if len(voxels) in (2, 4) and len(voxels) != channel_count and (voxels[-1] == voxels[-1].max()).all():
        voxels = voxels[:-1]
    if channel_count == 1 and (voxels == voxels[0]).all():
        return voxels[:1]
    return np.repeat(voxels, 3, axis=0) if (len(voxels), channel_count) == (1, 3) else voxels


def write_raster(voxels: np.ndarray, file: Path, exif_orientation: int = 1, source_orientation: int = 1) -> None:
    """Write z, y, x voxels as given. TIFF takes any dtype and depth, PNG one slice of up to 16 bits, and BMP of 8."""
    if file.suffix.lower() in TIFF_EXTENSIONS:
        import tifffile  # slow to import

        tags = [(int(ExifTags.Base.Orientation), "H", 1, exif_orientation, True)] if exif_orientation != 1 else []
        pages = voxels[0] if len(voxels) == 1 else voxels
        tifffile.imwrite(file, pages, photometric="minisblack", compression="zlib", extratags=tags)
        return
    if file.suffix.lower() == ".bmp":
        if voxels.max() > 255:
            raise UserError(f"{file.name} cannot hold the label value {voxels.max()}. Convert the image to PNG.")
        voxels = voxels.astype(np.uint8, copy=False)
    exif, text = Image.Exif(), PngImagePlugin.PngInfo()
    if exif_orientation != 1:
        exif[ExifTags.Base.Orientation] = exif_orientation
    if source_orientation != 1:
        text.add_text(SOURCE_ORIENTATION_KEY, str(source_orientation))
    Image.fromarray(voxels[0]).save(file, exif=exif, pnginfo=text)


class RasterScan(Scan):
    """A raster image whose grid and voxels have the display layout. Subclasses set `exif_orientation` first."""

    source_orientation = 1  # of the image that this mask was predicted for, if the mask is stored as displayed

    def __init__(
        self, file: Path, name: str, extension: str, grid: Grid, channels: int, native_extensions: tuple[str, ...]
    ) -> None:
        """`native_extensions` are those of the file's actual format, if it is lossless."""
        self.file, self.native_extensions = file, native_extensions
        is_lossless = extension in (".png", ".bmp", *TIFF_EXTENSIONS) and (grid.is_2d or extension in TIFF_EXTENSIONS)
        self.mask_extension = extension if is_lossless else (*native_extensions, ".png")[0]
        shape = to_display_layout(np.broadcast_to(False, grid.shape), self.exif_orientation).shape
        super().__init__(name, Grid(shape, grid.spacing, is_2d=grid.is_2d), channels)

    @abstractmethod
    def _read_stored(self) -> np.ndarray:
        """Return channels, z, y, x in the stored layout."""

    def _read(self) -> np.ndarray:
        voxels = self._read_stored()
        return to_display_layout(voxels.astype(np.uint8) if voxels.dtype == bool else voxels, self.exif_orientation)

    def read_on(self, target: Scan, *, trust_headers: bool = True) -> np.ndarray:
        """Read as `Scan.read_on` does.

        Of two files whose shapes are transposed, one without an EXIF orientation takes that of the other.
        """
        shape, target_shape = self.grid.shape, target.grid.shape
        if isinstance(target, RasterScan) and shape != target_shape and shape == (1, *target_shape[:0:-1]):
            own, other = (max(scan.exif_orientation, scan.source_orientation) for scan in (self, target))
            if own == 1 and EXIF_TRANSFORMS[other][0]:
                return to_display_layout(self.read(), other)
            if other == 1 and EXIF_TRANSFORMS[own][0]:
                return to_stored_layout(self.read(), own)
        return super().read_on(target, trust_headers=trust_headers)

    def write_mask(self, mask: np.ndarray, file: Path) -> None:
        """Write `mask`.

        In the scan's own format it gets the scan's layout and EXIF orientation, so that the two coincide even in
        viewers that ignore the tag.
        """
        if self.mask_extension in self.native_extensions:
            stored = to_stored_layout(mask, self.exif_orientation)
            write_raster(stored, file, self.exif_orientation, self.source_orientation)
        else:
            write_raster(mask, file, source_orientation=self.exif_orientation)


@contextmanager
def _lift_pillow_limit() -> Iterator[None]:
    """Suspend Pillow's global limit of 179 megapixels, which is far below ours."""
    with PILLOW_LIMIT_LOCK:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit


class PillowScan(RasterScan):
    def __init__(self, file: Path, name: str, extension: str, format_name: str, *, is_mask: bool) -> None:
        self.image_class, prefix = PILLOW_CLASSES[format_name], read_prefix(file, name)
        with self._open_image(file, name) as image:
            if getattr(image, "is_animated", False):
                raise UserError(f"{name} is an animation. Save one frame, or a 3D TIFF.")
            self.exif_orientation = _read_exif_orientation(image)
            self.source_orientation = parse_exif_orientation(image.info.get(SOURCE_ORIENTATION_KEY))
            # In a mask with a palette, the indices are the labels.
            self.mode = "RGB" if image.mode == "CMYK" or (image.mode == "P" and not is_mask) else image.mode
            grid = Grid((1, image.height, image.width), None, is_2d=True)
        self.is_lossy = format_name == "JPEG" or (format_name == "WebP" and b"VP8L" not in prefix)
        is_deep = format_name == "PNG" and prefix[PNG_BIT_DEPTH_OFFSET] == 16
        self.is_deep_color = is_deep and prefix[PNG_COLOR_TYPE_OFFSET] in PNG_CHANNEL_COUNTS
        channels = (
            PNG_CHANNEL_COUNTS[prefix[PNG_COLOR_TYPE_OFFSET]] if self.is_deep_color else Image.getmodebands(self.mode)
        )
        super().__init__(file, name, extension, grid, channels, (".png",) if format_name == "PNG" else ())

    def _open_image(self, file: Path, name: str) -> ImageFile.ImageFile:
        try:
            with _lift_pillow_limit():
                return self.image_class(file)
        except (OSError, SyntaxError) as error:
            if str(error).startswith(("Unsupported", "cannot handle")):
                raise UserError(f"{name} uses a variant of its format that is not supported: {error}.") from None
            raise

    def _read_stored(self) -> np.ndarray:
        if self.is_deep_color:  # Pillow would drop the low byte
            import imagecodecs

            pixels = imagecodecs.png_decode(self.file.read_bytes())[..., : self.channels]
        else:
            with self._open_image(self.file, self.name) as image:
                image.info.pop("transparency", None)
                pixels = np.asarray(image if image.mode == self.mode else image.convert(self.mode))
        return np.moveaxis(np.atleast_3d(pixels), -1, 0)[:, None]
