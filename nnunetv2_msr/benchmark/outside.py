"""Scores directories of other tools' masks on a benchmark's cases, before any model is trained."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nnunetv2_msr.benchmark.data import BenchmarkData
from nnunetv2_msr.benchmark.results import CaseSet
from nnunetv2_msr.errors import UserError
from nnunetv2_msr.evaluation.mapping import ToolMapping, check_mapped_names, read_mapping
from nnunetv2_msr.evaluation.mask_labels import MaskSurvey, survey_masks
from nnunetv2_msr.evaluation.matching import Matching
from nnunetv2_msr.evaluation.pairing import SourcePair, find_predictions, select_pairs
from nnunetv2_msr.evaluation.scoring import inspect_pairs, match_surveys
from nnunetv2_msr.evaluation.tools import Tool, match_by_mapping, name_errors, score_tool
from nnunetv2_msr.images.discovery_types import Source
from nnunetv2_msr.images.masks.problems import raise_problems
from nnunetv2_msr.report.comparison import Entry, create_tool_entry
from nnunetv2_msr.report.directories import check_directories, check_shared_structures
from nnunetv2_msr.report.groups import Groups, read_groups
from nnunetv2_msr.report.options import ReportOptions


class ReportInputs(NamedTuple):
    """What the report needs besides the models' results. The keys are those of the comparisons, "cv" and "test"."""

    options: ReportOptions = ReportOptions()
    groups: Mapping[str, Groups] = {}
    outside_entries: Mapping[str, Sequence[Entry]] = {}


def _join_matchings(base: Matching, outside: Matching) -> Matching:
    """Join references to the data set's labels (`base`) with those labels to a tool's (`outside`)."""
    by_values = {frozenset(one.reference): one for one in outside.structures}
    structures = [
        match._replace(name=one.name, reference=one.reference)
        for one in base.structures
        if (match := by_values.get(frozenset(one.predicted)))
    ]
    return Matching(structures, base.ignored, False, (base.decoders[0], outside.decoders[1]))


def _match_tool(
    name: str,
    directory: Path,
    sources: Mapping[str, SourcePair],
    description: Mapping[str, Any],
    base: Matching,
    mapping: ToolMapping | None,
) -> Tool:
    pairs, contents, problems = inspect_pairs(sources, [], True, {})  # origins are ignored, as for the models
    surveys = MaskSurvey("reference", None, {}, description, True), survey_masks("prediction", directory, contents[1])
    if mapping is not None:
        return Tool(name, pairs, match_by_mapping(surveys, problems, mapping, base), True)
    return Tool(name, pairs, _join_matchings(base, match_surveys(surveys, problems, [], {})), surveys[1].has_names)


def _pair_cases(
    case_set: CaseSet, cases: Sequence[str], masks: Mapping[str, Source], *, missing_as_empty: bool
) -> dict[str, SourcePair]:
    if not missing_as_empty:
        raise_problems("Its masks are not scored", select_pairs(case_set.labels, masks, cases)[1])
    return {case: SourcePair(case_set.labels[case], masks.get(case), case_set.cases[case].sources[0]) for case in cases}


def prepare_report(
    data: BenchmarkData,
    folds: Sequence[int],
    model_names: Collection[str],
    mask_directories: Mapping[str, Path],
    options: ReportOptions,
    tolerances: Mapping[str, Any],
) -> ReportInputs:
    """Check the report's options, and score the outside masks. Nothing is written.

    Args:
        data: The benchmark's cases and splits.
        folds: The folds whose validation cases are compared.
        model_names: The names that the report gives the benchmark's models.
        mask_directories: Each tool's masks, by its name: of all those cases, of all test cases, or both.
        options: What the report tests and shows.
        tolerances: NSD tolerances by label name or value. The empty name sets the default.
    """
    if taken := [name for name in mask_directories if name in model_names or name.startswith("Ensemble of ")]:
        raise UserError(f"--masks names {taken[0]}, which is a model's name. Choose another.")
    check_directories(mask_directories.values())
    options.check_baseline([*model_names, *mask_directories])
    case_sets = {"cv": (data.training, [case for fold in folds for case in data.splits[fold].val])}
    case_sets |= {"test": (data.test, list(data.test.cases))} if data.test else {}
    groups = {
        key: read_groups(options.groups_file, {case: case_set.patients[case] for case in cases})
        for key, (case_set, cases) in case_sets.items()
    }
    mappings, labels = read_mapping(options.mapping_file, mask_directories), data.description["labels"]
    bases = {key: case_set.get_matching(labels) for key, (case_set, _) in case_sets.items()}
    for mapping in mappings.values():
        check_mapped_names(mapping, dict.fromkeys(one.name for base in bases.values() for one in base.structures))
    if data.test and not data.test.cases.keys().isdisjoint(data.training.cases):
        del case_sets["cv"]  # a mask's name cannot tell the two apart
    references = {case: mask for case_set, _ in case_sets.values() for case, mask in case_set.labels.items()}
    tools: dict[str, list[Tool]] = {key: [] for key in case_sets}
    for name, directory in mask_directories.items():
        with name_errors(name):
            masks, problems = find_predictions(references, directory)
            raise_problems("Its masks are not scored", problems)
            if not (keys := [key for key, (_, cases) in case_sets.items() if not masks.keys().isdisjoint(cases)]):
                example = next(iter(case_sets.values()))[1][0]
                raise UserError(f"{directory} has no mask of a compared case, such as {example}.")
            for key in keys:
                sources = _pair_cases(*case_sets[key], masks, missing_as_empty=options.missing_as_empty)
                tools[key].append(
                    _match_tool(name, directory, sources, data.description, bases[key], mappings.get(name))
                )
                check_shared_structures(tools[key])
    entries: dict[str, list[Entry]] = {key: [] for key in case_sets}
    for key, (case_set, _) in case_sets.items():
        for tool in tools[key]:
            by_name = case_set.resolve_tolerances(tolerances, labels)
            scores = score_tool(tool, by_name, paper_scoring=options.paper_scoring)
            entries[key].append(create_tool_entry(tool, scores, case_set.patients))
    return ReportInputs(options, groups, entries)
