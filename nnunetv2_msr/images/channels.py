"""Groups images into cases by the channel names in their paths, as in sub-01_dwi or p1/t2."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.cases import Case, group_cases, has_rgb_names, normalize_file_name, split_channel_suffix
from nnunetv2_msr.images.discovery_types import Source
from nnunetv2_msr.images.formats.raster import RasterScan
from nnunetv2_msr.images.formats.tiff import TiffScan
from nnunetv2_msr.images.masks.pairing import get_path_parts, get_short_stem

SEPARATORS = "-_. "


def create_channel_expression(channel_names: Sequence[str]) -> str:
    """Match any of the names in any case. BIDS writes T1 as T1w."""
    return f"(?i:(?:{'|'.join(map(re.escape, sorted(channel_names, key=len, reverse=True)))})w?)"


def get_channel_index(text: str, channel_names: Sequence[str]) -> int:
    """Return the channel index of `text`, which is a match of `create_channel_expression`."""
    names = [name.casefold() for name in channel_names]
    return names.index(text.casefold() if text.casefold() in names else text[:-1].casefold())


def create_cases(channels: Iterable[tuple[str, int, Source]], channel_count: int) -> list[Case]:
    """Create cases from tuples of a case name, a channel index and an image."""
    return group_cases([replace(source, stem=f"{case}_{index:04}") for case, index, source in channels], channel_count)


def group_named_channels(images: Sequence[Source], channel_names: Sequence[str]) -> list[Case]:
    """Group `images` by channel name, omitting other images. Directory names count only if no file name matches."""
    word = re.compile(rf"(?<![^\W_]){create_channel_expression(channel_names)}(?![^\W_])")
    paths = [get_path_parts(source) for source in images]
    is_in_file_name = any(word.search(parts[-1]) for parts in paths)
    channels = []
    for source, parts in zip(images, paths, strict=True):
        searched = range(len(parts))[-1 if is_in_file_name else 0 :]
        if matches := [(index, match) for index in searched for match in word.finditer(parts[index])]:
            index, match = matches[-1]
            before, after = parts[index][: match.start()].rstrip(SEPARATORS), parts[index][match.end() :]
            parts[index] = (before + after).strip(SEPARATORS)
            if remaining := [part for part in parts if part and not word.fullmatch(part)]:
                channels.append((get_short_stem(remaining), get_channel_index(match[0], channel_names), source))
    return create_cases(channels, len(channel_names))


def _holds_all_channels(source: Source, channel_names: Sequence[str]) -> bool:
    """Return whether, by its header, `source` may be a case by itself."""
    try:
        scan = source.open()
        scan.interpret_channels(len(channel_names))
    except UserError:
        return False
    if not isinstance(scan, RasterScan):
        return scan.channels == len(channel_names)
    is_color = has_rgb_names(channel_names) or (isinstance(scan, TiffScan) and scan.uses_colormap)
    return is_color or scan.channels - len(channel_names) in (0, 1)  # one more may be an alpha channel


def group_images(images: Sequence[Source], channel_names: Sequence[str]) -> list[Case]:
    """Group `images` as `group_cases` does, and then by channel name where an image cannot be a case by itself.

    Every image is in one case. A case that is valid without the channel names keeps its images and its name.
    """
    cases = group_cases(images, len(channel_names))
    if len(channel_names) == 1:
        return cases
    single = [case.sources[0] for case in cases if len(case.sources) == 1]
    unnumbered = [source for source in single if split_channel_suffix(source)[1] not in range(len(channel_names))]
    used_names = {normalize_file_name(case.name) for case in cases}
    named_cases = [
        case
        for case in group_named_channels(unnumbered, channel_names)
        if normalize_file_name(case.name) not in used_names
        and not any(_holds_all_channels(source, channel_names) for source in case.sources)
    ]
    grouped_names = {source.name for case in named_cases for source in case.sources}
    other_cases = [case for case in cases if case.sources[0].name not in grouped_names]
    return sorted(other_cases + named_cases, key=lambda case: case.name)
