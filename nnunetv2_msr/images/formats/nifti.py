"""NIfTI files, through nibabel: it reads every legal header, and ITK refuses some.

ISA-L compresses and expands the voxels, several times as fast as zlib.
"""

import logging
import math
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from isal import igzip
from nibabel.volumeutils import apply_read_scaling
from numpy.lib.recfunctions import structured_to_unstructured

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.formats.signatures import check_data_files, is_gzipped
from nnunetv2_msr.images.grid import Grid, check_size
from nnunetv2_msr.images.orientation import Geometry
from nnunetv2_msr.images.scans import Scan

REPAIR_LOGGER = logging.Logger("nibabel repairs", logging.CRITICAL)  # nibabel would print each repair
MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # by the low bits of xyzt_units
CHUNK_BYTES = 2**20
QUATERNION_FIELDS = ("quatern_b", "quatern_c", "quatern_d")
GEOMETRY_FIELDS = (
    *("pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *(*QUATERNION_FIELDS, "qoffset_x", "qoffset_y", "qoffset_z"),
)
MAX_QUATERNION_NORM = 1.01  # rounding explains no more
SCALE_TOLERANCE = 0.01
UNSUPPORTED_DATATYPES = (1, 1536, 2048)  # single bits, and 128-bit floats
SCANNER_CODE, TEMPLATE_CODES = 1, (3, 4, 5)


def _open_stream(file: Path) -> BufferedIOBase:
    return igzip.open(file, "rb") if is_gzipped(file) else file.open("rb")


def _save_image(image: Any, file: Path) -> None:
    if file.suffix.lower() != ".gz":
        return image.to_filename(file)
    # Without a name and a time, equal voxels give equal files.
    with file.open("wb") as target, igzip.GzipFile("", "wb", fileobj=target, mtime=0) as stream:
        image.to_stream(stream)


def write_nifti(voxels: np.ndarray, grid: Grid, file: Path) -> None:
    """Write z, y, x `voxels` with a header in mm, whose qform is as close to its sform as possible."""
    image = nibabel.Nifti1Image((voxels[0] if grid.is_2d else voxels).T, None, dtype=voxels.dtype)
    image.header.set_xyzt_units("mm")
    if grid.affine is not None:
        image.set_qform(grid.affine_mm, "scanner")
        image.set_sform(grid.affine_mm, "scanner")
    image.header.set_zooms((grid.spacing_mm or (1, 1, 1))[::-1][: image.ndim])
    _save_image(image, file)


def _read_header(file: Path, name: str) -> Any:
    """Read the header without nibabel's repairs, which would replace a voxel size of 0 by 1."""
    with _open_stream(file) as stream:
        block = stream.read(nibabel.Nifti2Header.sizeof_hdr)
    classes = (nibabel.Nifti1Header, nibabel.Nifti2Header, nibabel.Spm2AnalyzeHeader)
    header_class: Any = next((one for one in classes if one.may_contain_header(block)), None)
    if header_class is None:
        raise EOFError("its header is truncated")
    header = header_class(block[: header_class.sizeof_hdr], check=False)
    if (code := int(header["datatype"])) in UNSUPPORTED_DATATYPES:
        raise UserError(f"{name} has the NIfTI datatype {code}, which is not supported. Convert it to another.")
    return header


def _read_sform(header: Any) -> np.ndarray | None:
    """Return the sform, or None if it is absent or singular."""
    sform = header.get_sform(coded=True)[0] if "sform_code" in header else None
    return sform if sform is not None and np.isfinite(sform).all() and np.linalg.det(sform) else None


def _read_qform(header: Any) -> np.ndarray | None:
    """Return the qform, or None if it is absent or invalid.

    As in the reference library, a quaternion past unit length is normalized.
    """
    if "qform_code" not in header:
        return None
    norm = math.hypot(*(float(header[field]) for field in QUATERNION_FIELDS))
    if not norm <= MAX_QUATERNION_NORM:
        return None
    for field in QUATERNION_FIELDS:
        header[field] = float(header[field]) / max(norm, 1)
    qform = header.get_qform(coded=True)[0]
    return qform if qform is not None and np.isfinite(qform).all() else None


def _locate_data_file(header_file: Path) -> Path:
    candidates = [header_file.with_suffix(extension) for extension in (".img", ".IMG", ".img.gz")]
    return next(filter(Path.exists, candidates), candidates[0])


class NiftiScan(Scan):
    """A NIfTI or Analyze file. Analyze has neither an sform nor a qform, and so no orientation."""

    def __init__(self, file: Path, name: str, extension: str) -> None:
        self.header = header = _read_header(file, name)
        self.name, self.mask_extension, shape = name, extension, header.get_data_shape()
        if len(shape) < 2:
            raise UserError(f"{name} has the shape {shape}, which is not an image.")
        is_single_file = "magic" in header and header["magic"] == header.single_magic
        self.data_file = file if is_single_file else _locate_data_file(file)
        self.data_files = () if is_single_file else check_data_files([self.data_file], name)
        self.offset = max(header.get_data_offset(), header.single_vox_offset if is_single_file else 0)
        if not is_single_file:
            self.mask_extension = ".hdr"
        header["vox_offset"] = 0
        is_2d, channels = len(shape) == 2, math.prod(shape[3:]) * len(header.get_data_dtype().names or "1")
        check_size((*shape, 1)[2::-1], channels, name)
        spacing, affine = self._resolve_geometry(is_2d)
        unit = MM_PER_UNIT.get(int(header["xyzt_units"]) % 8, 1.0) if "xyzt_units" in header else 1.0
        grid = Grid((*shape, 1)[2::-1], tuple(spacing[::-1].tolist()), affine, unit, is_2d)
        super().__init__(name, grid, channels)

    def _resolve_geometry(self, is_2d: bool) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the x, y, z spacing and the affine that pixdim, the sform and the qform agree on."""
        header, sform = self.header, _read_sform(self.header)
        spacing = np.abs([*header.get_zooms(), 1][:3], dtype=float)
        is_single_voxel = np.array([*header.get_data_shape(), 1][:3]) <= 1
        if (is_unset := ~np.isfinite(spacing) | (spacing == 0)).any():
            if sform is not None:
                spacing[is_unset] = Geometry(sform[:3, :3]).spacing[is_unset]
            elif is_unset[~is_single_voxel].any():
                raise UserError(f"{self.name} states no voxel size: its pixdim is {spacing.tolist()}. Correct it.")
            else:
                spacing[is_unset] = 1
            header["pixdim"][1:4] = spacing
        header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1
        header.check_fix(logger=REPAIR_LOGGER)
        sform, qform = _read_sform(header), _read_qform(header)
        if (
            sform is None
            and qform is None
            and "sform_code" in header
            and (header["sform_code"] or header["qform_code"])
        ):
            raise UserError(f"{self.name} has neither a valid sform nor a valid qform. Correct them, or their codes.")
        if sform is None:
            return spacing, qform
        has_unit_length = np.isclose(Geometry(sform[:3, :3]).spacing, 1, rtol=1e-4)
        # ACDC's sform holds the directions alone. With an origin and a qform, it may be a resampling to 1 mm.
        is_unscaled = has_unit_length.all() and (qform is None or not sform[:3, 3].any())
        sform = sform * [*np.where(is_unscaled | (has_unit_length & is_single_voxel), spacing, 1), 1]
        if is_2d:
            return spacing, sform
        stated = Geometry(sform[:3, :3])
        if qform is not None and (other := Geometry(qform[:3, :3]).orientation) != stated.orientation:
            self.orientation_conflict = f"its sform says {stated.orientation} and its qform {other}"
        if np.allclose(stated.spacing, spacing, rtol=SCALE_TOLERANCE):
            return spacing, sform
        # On a sheared grid, pixdim may hold the perpendicular distance between slices.
        heights = [*stated.spacing[:2], abs(np.linalg.det(stated.steps)) / stated.spacing[:2].prod()]
        if np.allclose(heights, spacing, rtol=SCALE_TOLERANCE):
            return stated.spacing, sform
        if qform is not None and header["qform_code"] == SCANNER_CODE and header["sform_code"] in TEMPLATE_CODES:
            return spacing, qform  # a registration to a template changes the scale
        raise UserError(
            f"{self.name} states two voxel sizes: {stated.spacing.round(4).tolist()} in its sform, and "
            f"{spacing.round(4).tolist()} in pixdim{'' if qform is None else ' and its qform'}. Correct the wrong one."
        )

    def _read(self) -> np.ndarray:
        shape, dtype = self.header.get_data_shape(), self.header.get_data_dtype()
        content = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
        is_raw = self.data_files and self.data_file.suffix != ".gz"  # voxels may start with gzip's signature
        with self.data_file.open("rb") if is_raw else _open_stream(self.data_file) as stream:
            stream.seek(self.offset)
            for start in range(0, len(content), CHUNK_BYTES):  # read at once, gzip would hold a second copy
                if stream.readinto(chunk := content.data[start : start + CHUNK_BYTES]) < len(chunk):
                    raise EOFError("it is truncated")
            stream.read()  # gzip verifies its checksum at the end
        voxels = content.view(dtype).reshape(shape, order="F")
        if dtype.names:
            voxels = structured_to_unstructured(voxels)
        else:
            voxels = apply_read_scaling(voxels, *self.header.get_slope_inter())
        return voxels.T.reshape(-1, *self.grid.shape)

    def write_mask(self, mask: np.ndarray, file: Path) -> None:
        image_class: Any = nibabel.Spm2AnalyzeImage
        if isinstance(self.header, nibabel.Nifti2Header):
            image_class = nibabel.Nifti2Pair if self.mask_extension == ".hdr" else nibabel.Nifti2Image
        elif isinstance(self.header, nibabel.Nifti1Header):
            image_class = nibabel.Nifti1Pair if self.mask_extension == ".hdr" else nibabel.Nifti1Image
        image = image_class((mask[0] if self.grid.is_2d else mask).T, None)
        for field in (*GEOMETRY_FIELDS, "orient", "origin"):  # the last two are Analyze's
            if field in image.header:
                image.header[field] = self.header[field]
        _save_image(image, file)
