"""The table of `--groups`, which assigns cases to subgroups such as a site or a cardiac phase."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.masks.names import normalize_name
from nnunetv2_msr.images.masks.pairing import get_pairing_key
from nnunetv2_msr.images.masks.problems import format_examples
from nnunetv2_msr.images.sources import RASTERS, VOLUMES
from nnunetv2_msr.utils.user_tables import read_user_table

log = logging.getLogger(__name__)
MAX_GROUP_COUNT = 20
NO_GROUP = "(not given)"
KEY_HEADING = re.compile(r"(case|patient|subject|file)?(id|name|identifier)?")
EXTENSION = re.compile(f"(?i)({'|'.join(map(re.escape, [*VOLUMES, *RASTERS]))})$")

Groups = Mapping[str, Mapping[str, str]]  # for each column, each case's group


def _get_loose_key(name: str) -> Hashable:
    """Ignore case, separators, a file extension, and the leading zeros that a spreadsheet drops."""
    return tuple(token.lstrip("0") for token in get_pairing_key(EXTENSION.sub("", name)))


def _find_rows(cells: Sequence[str], patients: Mapping[str, str]) -> dict[str, list[int]]:
    """Return for each case the indices of the `cells` that name it or, if none does, its patient."""
    rows: dict[str, list[int]] = {}
    key_functions: tuple[Callable[[str], Hashable], ...] = (str, _get_loose_key)
    for names in ({case: case for case in patients}, patients):
        for get_key in key_functions:
            indices, names_by_key = defaultdict(list), defaultdict(set)
            for index, cell in enumerate(cells):
                indices[get_key(cell)].append(index)
            for name in names.values():
                names_by_key[get_key(name)].add(name)
            for case, name in names.items():
                if (key := get_key(name)) and key in indices and len(names_by_key[key]) == 1:
                    rows.setdefault(case, indices[key])
    return rows


def _get_group_key(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).casefold()


def _read_column(file: Path, heading: str, cells: Sequence[str], rows: Mapping[str, Sequence[int]]) -> dict[str, str]:
    spellings = {_get_group_key(cell): cell for cell in reversed(cells)} | {"": NO_GROUP}
    groups = {}
    for case, indices in rows.items():
        groups[case], *others = dict.fromkeys(spellings[_get_group_key(cells[index])] for index in indices)
        if others:
            raise UserError(
                f"In {file}, {case} has two groups in the column {heading}: {groups[case]} and {others[0]}."
            )
    return groups


def read_groups(file: Path | None, patients: Mapping[str, str]) -> Groups:
    """Read the groups of the cases in `patients`, each of which needs a row. Rows of other cases are ignored."""
    if file is None:
        return {}
    header, table = read_user_table(file)
    columns = dict(zip(header, zip(*table, strict=True), strict=True))
    key_headings = [heading for heading in header if KEY_HEADING.fullmatch(normalize_name(heading))] or header
    found = {heading: _find_rows(columns[heading], patients) for heading in key_headings}
    key_heading = max(found, key=lambda heading: (len(found[heading]), len(set(columns[heading]))))
    if missing := [case for case in patients if case not in found[key_heading]]:
        raise UserError(
            f"{file} has no row for {format_examples(missing)}. Below a header, its column {key_heading} must name "
            "each case or its patient."
        )
    groups = {}
    for heading in (heading for heading in header if len(found.get(heading, ())) < len(patients)):
        column = _read_column(file, heading, columns[heading], found[key_heading])
        if (count := len(set(column.values()))) > MAX_GROUP_COUNT:
            log.warning("The column %s has %d groups, more than %d, and is left out.", heading, count, MAX_GROUP_COUNT)
        else:
            groups[heading] = column
    if not groups:
        raise UserError(f"{file} has no column of at most {MAX_GROUP_COUNT} groups beside {key_heading}.")
    return groups
