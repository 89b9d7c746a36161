"""Gives the structures that masks name their label values, and applies `--structures`."""

import logging
import shlex
from collections.abc import Collection, Mapping

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.masks.names import (
    IGNORE,
    MAX_LISTED_NAMES,
    find_name,
    group_spellings,
    select_structures,
)
from nnunetv2_msr.images.masks.problems import Problem, ProblemKind, format_examples
from nnunetv2_msr.importing.layouts import Layout

log = logging.getLogger(__name__)


def _keep_labels(layout: Layout, kept_names: Collection[str]) -> None:
    if layout.names is None or layout.regions:
        raise UserError("--structures selects labels by name. Name the values with --label_names, without regions.")
    layout.background = [*layout.background, *(value for value, name in layout.names.items() if name not in kept_names)]
    layout.names = {value: name for value, name in layout.names.items() if name in kept_names}


def _select_stored_labels(layout: Layout) -> None:
    """Apply `--structures` to masks that do not name their segments."""
    _keep_labels(layout, known_names := list((layout.names or {}).values()))
    selected = select_structures(layout.selection, known_names)
    if merged := [name for name, sources in selected.items() if len(sources) > 1]:
        raise UserError(f"--structures merges labels into {merged[0]}, which needs masks that name their structures.")
    new_names = {sources[0]: name for name, sources in selected.items()}
    _keep_labels(layout, new_names)
    layout.names = {value: new_names[name] for value, name in (layout.names or {}).items()}


def _look_up_values(layout: Layout, names: Collection[str]) -> dict[str, int]:
    """Return the values that dataset.json or --label_names gives to `names`."""
    known = {name: value for value, name in (layout.names or {}).items()}
    if layout.regions:
        known = {name: value for name, value in layout.regions["labels"].items() if isinstance(value, int) and value}
    matches = {name: find_name(name, known) for name in names}
    if unknown := [name for name, match in matches.items() if match is None]:
        example = shlex.join(["--structures", f"{next(iter(known), 'liver')}={unknown[0]}"])
        raise UserError(
            f"The masks name {format_examples(unknown, MAX_LISTED_NAMES)}, but the labels are "
            f"{format_examples(known, MAX_LISTED_NAMES)}. Segments match by name, never by value. List the labels to "
            f"import, each with its name in the masks if that differs, as in {example}."
        )
    if layout.selection:
        _keep_labels(layout, matches.values())  # type: ignore[arg-type]
    return {name: known[match] for name, match in matches.items() if match}


def _handle_missing(layout: Layout, structures: Mapping[str, set[str]], names_by_case: Mapping[str, set[str]]) -> None:
    """Apply `--missing_structures`. A structure that a mask does not name may be absent, or not annotated."""
    missing = {
        structure: cases
        for structure, spellings in structures.items()
        if (cases := [case for case, names in names_by_case.items() if names.isdisjoint(spellings)])
    }
    incomplete = {case for cases in missing.values() for case in cases}
    if not missing:
        return
    if layout.missing_structures == "skip":
        text = "%d cases are left out, because they lack a structure: %s."
        log.warning(text, len(incomplete), format_examples(sorted(incomplete)))
        layout.cases = [case for case in layout.cases if case.name not in incomplete]
        layout.labels = {case: mask for case, mask in layout.labels.items() if case not in incomplete}
        layout.test -= incomplete
    elif layout.missing_structures == "background":
        log.info("%d cases lack a structure, which is background there: %s.", len(incomplete), format_examples(missing))
    else:
        complete = [structure for structure in structures if structure not in missing][:MAX_LISTED_NAMES]
        advice = (
            "If these structures are absent from those scans, add --missing_structures background. If they were not "
            "drawn, leave those cases out with --missing_structures skip, or list the structures to import, as in "
            f"{shlex.join(['--structures', *(complete or list(structures)[:1])])}. NAME=A+B merges two names."
        )
        for structure, cases in missing.items():
            text = f"{structure} is not named in {len(cases)} of {len(names_by_case)} cases: {format_examples(cases)}."
            layout.problems.append(Problem(ProblemKind.MISSING_STRUCTURE, text, advice))


def assign_values(layout: Layout, segment_names: Mapping[str, Collection[str]]) -> dict[str, int]:
    """Update `layout` from each case's `segment_names`, and return the stored value of each spelling."""
    names_by_case = {case: set(names) for case, names in segment_names.items() if names}
    if not names_by_case:
        if layout.selection:
            _select_stored_labels(layout)
        return {}
    spellings = group_spellings(names_by_case.values())
    selected = select_structures(layout.selection or list(spellings), spellings)
    structures = {name: {one for source in sources for one in spellings[source]} for name, sources in selected.items()}
    if layout.names is not None:
        values = _look_up_values(layout, structures)
    elif unnamed := [case for case in segment_names if case not in names_by_case]:
        raise UserError(
            f"The mask of {min(names_by_case)} names its structures, but {len(unnamed)} hold only values: "
            f"{format_examples(unnamed)}. Name those with --label_names, as in "
            f"{shlex.quote(f'1={next(iter(structures), IGNORE)}')}."
        )
    else:  # nnU-Net requires the ignore label to be the largest
        values = {name: value for value, name in enumerate(sorted(structures, key=lambda name: name == IGNORE), 1)}
        layout.names = {value: name for name, value in values.items()}
    if variants := [" = ".join(group) for group in spellings.values() if len(group) > 1]:
        log.info("These spellings name one structure: %s.", format_examples(variants))
    _handle_missing(layout, structures, names_by_case)
    return {spelling: values[name] for name, group in structures.items() for spelling in group}
