"""Finds the layout of a directory of images and masks."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.cases import group_cases
from nnunetv2_msr.images.channels import (
    create_cases,
    create_channel_expression,
    get_channel_index,
    group_named_channels,
)
from nnunetv2_msr.images.discovery_types import Source
from nnunetv2_msr.images.masks.discovery import (
    MaskFiles,
    PairedCases,
    check_pairing,
    drop_unreferenced_series,
    find_mask_files,
    pair_cases,
    select_masks,
)
from nnunetv2_msr.images.masks.pairing import Pairing
from nnunetv2_msr.images.masks.patterns import PathPattern, group_masks, suggest_import_pattern
from nnunetv2_msr.images.masks.problems import format_examples
from nnunetv2_msr.images.sources import find_images
from nnunetv2_msr.importing.layouts import Layout, apply_dataset_json

log = logging.getLogger(__name__)
DIRECTORY_PAIRS = (("imagesTr", "labelsTr"), ("images", "labels"), ("images", "masks"), ("img", "label"))


def _add_cases(layout: Layout, paired: PairedCases, *, is_test: bool) -> None:
    used_names = {case.name for case in layout.cases}
    for case in paired.cases:
        name = f"test_{case.name}" if case.name in used_names else case.name
        layout.cases.append(replace(case, name=name))
        layout.labels |= {name: paired.masks[case.name]} if case.name in paired.masks else {}
        layout.test |= {name} if is_test else set()
    layout.problems += paired.problems


def _pair_by_name(images: Sequence[Source], masks: MaskFiles, channel_names: Sequence[str]) -> PairedCases:
    """Group channels by nnU-Net's suffixes, or by name if that pairs more files, and pair the cases with `masks`."""
    paired = pair_cases(group_cases(images, len(channel_names)), masks)
    is_split = len(channel_names) > 1 and all(len(case.sources) == 1 for case in paired.cases)
    if (paired.unpaired_count or is_split) and (cases := group_named_channels(images, channel_names)):
        by_channel = pair_cases(cases, masks)
        if (
            by_channel.unpaired_count < paired.unpaired_count
            and len(by_channel.masks) >= len(cases) * bool(masks.sources) / 2
        ):
            used_names = {source.name for case in cases for source in case.sources}
            if others := [source.name for source in images if source.name not in used_names]:
                log.warning("%d images of other channels are left out: %s.", len(others), format_examples(others))
            return by_channel
    return paired


def _pair_by_pattern(
    images: Sequence[Source], masks: MaskFiles, channel_names: Sequence[str], patterns: Sequence[str]
) -> PairedCases:
    image_pattern = PathPattern(patterns[0], "channel", rf"{create_channel_expression(channel_names)}|\d{{4}}")
    image_matches = image_pattern.match_sources(images)
    known_cases = {match["case"] for _, match in image_matches}
    image_files = {source.files for source, _ in image_matches}
    mask_matches = [
        (source, match)
        for source, match in PathPattern(patterns[1], "structure").match_sources(masks.sources, known_cases)
        if match["case"] in known_cases or source.files not in image_files
    ]
    mask_files = {source.files for source, _ in mask_matches}
    channels = []
    for source, match in image_matches:
        if source.files not in mask_files:
            text = match.groupdict().get("channel", "0000")
            index = int(text) if text.isdecimal() and len(text) == 4 else get_channel_index(text, channel_names)
            channels.append((match["case"], index, source))
    cases, keys = create_cases(channels, len(channel_names)), {source.name: key for key, _, source in channels}
    by_key, pairing = group_masks(mask_matches), Pairing()
    for case in cases:
        for mask in by_key.masks.get(keys[case.sources[0].name], ()):
            pairing.add(case.name, mask)
    if others := [source.name for source in images if source.files not in image_files | mask_files]:
        log.info("%d files do not match --pattern and are left out: %s.", len(others), format_examples(others))
    return PairedCases(cases, *check_pairing(pairing, [mask for found in by_key.masks.values() for mask in found]))


def _find_images_beside(directory: Path, label_directory: Path | None) -> list[Source]:
    return find_images(
        directory, lambda path: label_directory is not None and path.resolve() == label_directory.resolve()
    )


def _prefix_names(sources: Sequence[Source], directory: Path, root: Path) -> list[Source]:
    prefix = f"{directory.name}/" if directory.parent == root else ""
    return [replace(source, name=prefix + source.name) for source in sources]


def create_directory_layout(
    directory: Path, label_directory: Path | None, channel_names: Sequence[str], patterns: Sequence[str] | None = None
) -> Layout:
    """Find and pair the images and masks in `directory`. `patterns` are those of `--pattern`."""
    layout = Layout(directory.resolve().name, list(channel_names))
    if (directory / "dataset.json").exists():
        apply_dataset_json(layout, directory / "dataset.json")
    if not layout.channel_names:
        raise UserError("Name the channels, as in --channels CT or --channels T1 T2. CT is normalized differently.")
    if label_directory is not None and not label_directory.is_dir():
        raise UserError(f"--labels {label_directory} is not a directory.")
    if patterns:
        images, masks = _find_images_beside(directory, label_directory), find_mask_files(label_directory or directory)
        _add_cases(layout, _pair_by_pattern(images, masks, layout.channel_names, patterns), is_test=False)
        return layout

    pairs = [(directory / first, label_directory or directory / second) for first, second in DIRECTORY_PAIRS]
    pairs += [(directory, label_directory)] if label_directory else []
    found = next(((first, second) for first, second in pairs if first.is_dir() and second.is_dir()), None)
    if found and found[0].resolve() != found[1].resolve():
        images, masks = _find_images_beside(*found), find_mask_files(found[1])
        listed = _prefix_names(images, found[0], directory)
        listed += masks.sources if label_directory else _prefix_names(masks.sources, found[1], directory)
    else:
        masks = select_masks(find_mask_files(directory))
        mask_names = {mask.name for mask in masks.others}
        images = [source for source in find_images(directory) if source.name not in mask_names]
        listed = images + masks.sources
    paired = _pair_by_name(images, masks, layout.channel_names)
    if masks.dicom_segmentations and not paired.problems:
        paired = paired._replace(cases=drop_unreferenced_series(paired.cases, paired.masks))
    if paired.unpaired_count:
        layout.pairing_advice = suggest_import_pattern(listed, layout.channel_names)
        paired = paired._replace(problems=[one._replace(advice=layout.pairing_advice) for one in paired.problems])
    _add_cases(layout, paired, is_test=False)
    if found and (directory / "imagesTs").is_dir():
        masks = find_mask_files(directory / "labelsTs") if (directory / "labelsTs").is_dir() else MaskFiles([], [])
        _add_cases(
            layout, _pair_by_name(find_images(directory / "imagesTs"), masks, layout.channel_names), is_test=True
        )
    return layout
