"""Matches the spellings of structure names, and parses `--structures`."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.masks.problems import format_examples

BACKGROUND, IGNORE = "background", "ignore"
MAX_LISTED_NAMES = 30
# A separator between digits, as in rib_1_2, and a sign, as in CD4-, are part of the name.
SEPARATORS = re.compile(r"(?<=\d)([\s_.-]+)(?=\d)|[\s_.]+|-+(?=\s*\w)")


def normalize_name(name: str) -> str:
    """Return a key without case and separators. The order of words is kept: Lung-GTV is not GTV-Lung."""
    return SEPARATORS.sub(lambda match: "_" if match[1] else "", unicodedata.normalize("NFKC", name).casefold())


def group_spellings(names_by_mask: Iterable[Collection[str]]) -> dict[str, list[str]]:
    """Return each structure's spellings under the most frequent one, in alphabetical order.

    Spellings that occur together in one mask, such as PTV_a and PTVa, are different structures.
    """
    counts, distinct_keys = Counter[str](), set()
    for names in map(set, names_by_mask):
        counts.update(names)
        distinct_keys |= {key for key, count in Counter(map(normalize_name, names)).items() if count > 1}
    groups = defaultdict(list)
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        if (key := normalize_name(name)) != BACKGROUND:
            groups[key, name if key in distinct_keys else ""].append(name)
    return {groups[key][0]: groups[key] for key in sorted(groups, key=lambda key: _get_sort_key(groups[key][0]))}


def _get_sort_key(name: str) -> tuple[list[str | int], str]:
    """Sort rib_2 before rib_10."""
    parts = re.split(r"(\d+)", normalize_name(name))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def find_name(name: str, known_names: Collection[str]) -> str | None:
    """Return the one of `known_names` that `name` spells."""
    if name in known_names:
        return name
    matches = [known for known in known_names if normalize_name(known) == normalize_name(name)]
    return matches[0] if len(matches) == 1 else None


def resolve_names(text: str, known_names: Collection[str]) -> list[str]:
    """Return the `known_names` that `text` lists, as NAME or NAME+NAME. A name may itself contain a plus sign."""
    parts, names, start = text.split("+"), [], 0
    while start < len(parts):
        for stop in range(len(parts), start, -1):
            if name := find_name("+".join(parts[start:stop]), known_names):
                break
        else:
            listed = format_examples(known_names, MAX_LISTED_NAMES)
            raise UserError(f"--structures names {parts[start]}, but the masks have {listed}.")
        names.append(name)
        start = stop
    return names


def select_structures(selection: Sequence[str], known_names: Collection[str]) -> dict[str, list[str]]:
    """Parse NAME and NAME=SOURCE+SOURCE. Return the `known_names` that make up each selected structure."""
    selected = {}
    for text in selection:
        name, _, sources = (text, "", "") if find_name(text, known_names) else text.partition("=")
        if not name or name in selected:
            raise UserError(f"--structures takes NAME or NAME=SOURCE+SOURCE, each NAME once, not {text!r}.")
        selected[name] = resolve_names(sources or name, known_names)
    counts = Counter(source for sources in selected.values() for source in sources)
    if repeated := [source for source, count in counts.items() if count > 1]:
        raise UserError(f"--structures selects {repeated[0]} twice.")
    return selected
