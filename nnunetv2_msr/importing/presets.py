"""The layouts of public data sets, from plans/datasets.json."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import msgspec

from nnunetv2_msr.images.cases import Case
from nnunetv2_msr.images.discovery_types import Source
from nnunetv2_msr.images.masks.problems import Problem, ProblemKind
from nnunetv2_msr.images.sources import find_sources
from nnunetv2_msr.importing.layouts import Layout
from nnunetv2_msr.utils.settings import Settings, read_presets


class DatasetPreset(Settings, frozen=True):
    name: str
    credit: str
    channels: dict[str, str]
    image: str  # these two match the end of a path, without the file's extension
    label: str
    test: str
    labels: dict[int, str]
    prefix: str = ""
    patient: str = ".+"
    background: tuple[int, ...] = ()
    regions: dict[str, list[int]] | None = None
    trust_arrays: bool = False


def create_preset_layout(directory: Path, name: str) -> Layout:
    preset = msgspec.convert(read_presets("datasets")[name], DatasetPreset, strict=False)
    layout = Layout(preset.name, list(preset.channels.values()), names=preset.labels, background=preset.background)
    layout.patient, layout.trust_arrays, layout.credit = (
        preset.patient,
        preset.trust_arrays,
        {"reference": preset.credit},
    )
    if preset.regions:
        order = list(range(1, len(preset.regions) + 1))
        layout.regions = {"labels": {"background": 0} | preset.regions, "regions_class_order": order}
    images: dict[str, list[Source]] = defaultdict(list)
    for source in find_sources(directory)[0]:
        path = source.name[: -len(source.extension)]
        if match := re.search(rf"(^|/){preset.image}$", path):
            case, channel = preset.prefix + match["case"], match.groupdict().get("channel", "")
            images[case].append(replace(source, stem=f"{case}_{list(preset.channels).index(channel):04}"))
            layout.test |= {case} if re.search(preset.test, source.name) else set()
        elif match := re.search(rf"(^|/){preset.label}$", path):
            layout.labels[preset.prefix + match["case"]] = source
    layout.cases = [
        Case(case, tuple(sorted(found, key=lambda one: one.stem))) for case, found in sorted(images.items())
    ]
    layout.problems += [
        Problem(ProblemKind.UNPAIRED_MASK, f"The labels {mask.name} belong to no image.")
        for case, mask in layout.labels.items()
        if case not in images
    ]
    return layout
