"""Reader classes for nnU-Net, which looks them up in this module by the name that the plans store.

Plans cannot pass arguments to a reader, so those are part of the name, and each class is created on first access.
"""

from functools import cache

from nnunetv2.imageio.base_reader_writer import BaseReaderWriter

from nnunetv2_msr.images.masks.numbering import SOURCE_READER_PREFIX
from nnunetv2_msr.images.readers.orienting import ORIENTABLE_READERS, OrientingReader
from nnunetv2_msr.images.readers.source_values import SourceValueReader


@cache
def __getattr__(name: str) -> type[BaseReaderWriter]:
    if name.startswith(SOURCE_READER_PREFIX):
        from nnunetv2.imageio.reader_writer_registry import recursive_find_reader_writer_by_name  # slow to import

        wrapped = recursive_find_reader_writer_by_name(name.removeprefix(SOURCE_READER_PREFIX))()
        return type(name, (SourceValueReader,), {"__module__": __name__, "wrapped": wrapped})
    stock, *orientations = name.split("_")
    if stock not in ORIENTABLE_READERS or not orientations:
        raise AttributeError(name)
    members = {"__module__": __name__, "stock": ORIENTABLE_READERS[stock](), "orientations": tuple(orientations)}
    return type(name, (OrientingReader,), members)
