"""The table of `--mapping`: which of each tool's labels make up each structure of the references."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.evaluation.mask_labels import MaskLabels, Values
from nnunetv2_msr.evaluation.matching import VALUES, Matching, Structure, create_decoder
from nnunetv2_msr.images.masks.names import BACKGROUND, MAX_LISTED_NAMES, find_name, normalize_name, resolve_names
from nnunetv2_msr.images.masks.problems import format_examples
from nnunetv2_msr.utils.user_tables import read_user_table

log = logging.getLogger(__name__)
ToolMapping = Mapping[str, str]  # a tool's cell for each structure; an empty one means that the tool lacks it


def _clean_values(cell: str) -> str:
    """Undo what a spreadsheet or a person does to values: 5.0, 05 and 2 + 3 are 5, 5 and 2+3."""
    matches = [re.fullmatch(r"0*(\d+)(?:\.0+|,0+)?", part.strip()) for part in cell.split("+")]
    return "+".join(match[1] for match in matches if match) if all(matches) else cell


def read_mapping(file: Path | None, tool_names: Collection[str]) -> dict[str, ToolMapping]:
    """Return the column of each tool that has one. The structures are in the column "structure", or else the first."""
    if file is None:
        return {}
    header, rows = read_user_table(file)
    key_index = header.index(find_name("structure", header) or header[0])
    if find_name(header[key_index], tool_names):
        raise UserError(f"{file} starts with the column {header[key_index]}. Add a first column, structure.")
    structures = [_clean_values(row[key_index]) for row in rows]
    if not all(structures) or len(set(map(normalize_name, structures))) < len(structures):
        raise UserError(f"In {file}, the column {header[key_index]} must name a structure in each row, each once.")
    columns = {name: index for index, name in enumerate(header) if index != key_index}
    by_tool = {tool: index for name, index in columns.items() if (tool := find_name(name, tool_names))}
    unused = [name for name, index in columns.items() if index not in by_tool.values()]
    # A misspelled column would leave its tool to be matched by equal values.
    if not by_tool or (unused and len(by_tool) < len(tool_names)):
        raise UserError(
            f"{file} has the column {unused[0]}, but the directories of masks are named: "
            f"{', '.join(tool_names) or 'none is given'}. Rename or remove the column."
        )
    return {
        tool: {
            structure: _clean_values(row[index])
            for structure, row in zip(structures, rows, strict=True)
            if normalize_name(structure) not in (BACKGROUND, "0")
        }
        for tool, index in by_tool.items()
    }


def _find_structure(row_name: str, names: Collection[str]) -> str | None:
    """References without names have the structures label_1, label_2 and so on, which a row may call 1 and 2."""
    return find_name(row_name, names) or find_name(f"label_{row_name}", names)


def check_mapped_names(mapping: ToolMapping, names: Collection[str]) -> None:
    if unknown := [name for name in mapping if not _find_structure(name, names)]:
        raise UserError(
            f"--mapping has a row for {unknown[0]}, but the references have {format_examples(names, MAX_LISTED_NAMES)}."
        )


def _resolve_cell(name: str, cell: str, predicted: MaskLabels) -> Values:
    if re.fullmatch(VALUES, cell) and not predicted.is_named:
        values = tuple(map(int, cell.split("+")))
        if predicted.present_values.isdisjoint(values):
            log.warning("--mapping gives %s the value %s, which no mask in %s holds.", name, cell, predicted.directory)
        return values
    if not predicted.is_own:
        raise UserError(f"--mapping gives {name} as {cell!r}, but these masks have only values, such as 5 or 2+3.")
    try:
        names = resolve_names(cell, predicted.parts)
    except UserError:
        listed = format_examples(predicted.parts, MAX_LISTED_NAMES)
        raise UserError(f"--mapping gives {name} as {cell!r}, but these masks have {listed}.") from None
    return predicted.get_stored_values(tuple(value for match in names for value in predicted.parts[match]))


def apply_mapping(mapping: ToolMapping, base: Matching, sides: Sequence[MaskLabels]) -> Matching:
    """Match those structures of `base` for which `mapping` has a cell. Only the references' side of `base` is used."""
    names, (reference, predicted) = [one.name for one in base.structures], sides
    cells = {_find_structure(row_name, names): cell for row_name, cell in mapping.items()}
    if unlisted := [name for name in names if name not in cells]:
        log.warning("--mapping has no row for %s, so it is not scored.", format_examples(unlisted, MAX_LISTED_NAMES))
    structures = [
        Structure(one.name, one.reference, _resolve_cell(one.name, cells[one.name], predicted))
        for one in base.structures
        if cells.get(one.name)
    ]
    if not structures:
        raise UserError(f"--mapping gives these masks none of {format_examples(names, MAX_LISTED_NAMES)}.")
    decoder = create_decoder(predicted, reference, {one.name: (one.predicted, one.reference) for one in structures})
    return Matching(structures, base.ignored, False, (base.decoders[0], decoder))
