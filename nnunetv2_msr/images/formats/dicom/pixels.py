"""Stored pixel values. imagecodecs decodes compressed frames: pydicom's own plugins for lossless JPEG are GPL."""

from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
import pydicom
from pydicom import uid
from pydicom.encaps import generate_frames
from pydicom.pixels import iter_pixels
from pydicom.pixels.utils import get_j2k_parameters, pixel_dtype

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.formats.dicom.datasets import get_frame_count

# By (is implicit VR, is little endian), for a file without file meta information.
NATIVE_SYNTAXES: dict[tuple[bool | None, bool | None], uid.UID] = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}
# Syntaxes that pydicom does not decode, each with one that stores pixels identically.
EQUIVALENT_SYNTAXES = {
    "1.2.840.113619.5.2": uid.ExplicitVRBigEndian,  # GE's private syntax, where only the pixels are big endian
    "1.2.840.10008.1.20": uid.ImplicitVRLittleEndian,  # Papyrus 3
    "1.2.840.10008.1.2.4.53": uid.JPEGExtended12Bit,  # retired: spectral selection
    "1.2.840.10008.1.2.4.55": uid.JPEGExtended12Bit,  # retired: full progression
}


def _get_decoder(syntax: uid.UID, dataset: pydicom.Dataset, name: str) -> Callable[[bytes], np.ndarray]:
    import imagecodecs

    if syntax in uid.JPEGTransferSyntaxes:
        return imagecodecs.jpeg_decode
    if syntax in uid.JPEGLSTransferSyntaxes:
        return imagecodecs.jpegls_decode
    if syntax in uid.JPEG2000TransferSyntaxes:
        return imagecodecs.jpeg2k_decode
    if syntax == uid.RLELossless:
        dtype, count = pixel_dtype(dataset), dataset.Rows * dataset.Columns
        return lambda data: np.frombuffer(imagecodecs.dicomrle_decode(data, dtype), dtype, count)
    raise UserError(f"{name} has the unsupported transfer syntax {syntax.name}. Decompress it.")


def _iterate_compressed_frames(dataset: pydicom.Dataset, syntax: uid.UID, name: str) -> Iterator[np.ndarray]:
    decode = _get_decoder(syntax, dataset, name)
    dtype = np.dtype(f"{'ui'[dataset.PixelRepresentation]}{max(dataset.BitsAllocated // 8, 1)}")
    for data in generate_frames(dataset.PixelData, number_of_frames=get_frame_count(dataset)):
        pixels = decode(data).astype(dtype)
        # Codecs return signed values as unsigned. The shifts extend the sign and clear unused bits (PS3.5 8.1.1).
        parameters = get_j2k_parameters(data) if syntax in uid.JPEG2000TransferSyntaxes else {}
        unused_bits = max(8 * dtype.itemsize - parameters.get("precision", dataset.BitsStored), 0)
        yield (pixels << unused_bits >> unused_bits).reshape(dataset.Rows, dataset.Columns)


def _iterate_bit_frames(dataset: pydicom.Dataset) -> Iterator[np.ndarray]:
    """Yield 1-bit frames. These are not aligned to bytes (PS3.5 8.1.1), which `iter_pixels` assumes."""
    packed, pixel_count = np.frombuffer(dataset.PixelData, np.uint8), dataset.Rows * dataset.Columns
    for index in range(get_frame_count(dataset)):
        start, offset = divmod(index * pixel_count, 8)
        bits = np.unpackbits(packed[start : start + pixel_count // 8 + 2], bitorder="little")
        yield bits[offset : offset + pixel_count].reshape(dataset.Rows, dataset.Columns)


def iterate_frames(dataset: pydicom.Dataset, name: str) -> Iterator[np.ndarray]:
    """Yield each grayscale frame as stored. MONOCHROME1 only affects display (PS3.3 C.7.6.3.1.2)."""
    syntax = dataset.file_meta.get("TransferSyntaxUID") or NATIVE_SYNTAXES[dataset.original_encoding]
    dataset.file_meta.TransferSyntaxUID = syntax = EQUIVALENT_SYNTAXES.get(syntax, syntax)
    if syntax not in uid.UncompressedTransferSyntaxes:
        frames = _iterate_compressed_frames(dataset, syntax, name)
    elif dataset.BitsAllocated == 1:
        frames = _iterate_bit_frames(dataset)
    else:
        # The defaults are for files that omit these required attributes.
        dataset.SamplesPerPixel, dataset.PhotometricInterpretation = 1, "MONOCHROME2"
        frames = iter_pixels(dataset, raw=True)
    frame_count = 0
    for frame in islice(frames, get_frame_count(dataset)):
        frame_count += 1
        yield frame
    if frame_count < get_frame_count(dataset):
        raise EOFError
