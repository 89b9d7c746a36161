"""`--pattern`: path templates such as {case}/segmentations/{structure}.nii.gz."""

import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import takewhile

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.discovery_types import Source
from nnunetv2_msr.images.masks.discovery import count_label_maps
from nnunetv2_msr.images.masks.pairing import LABEL_WORD, TOKEN, Pairing
from nnunetv2_msr.images.masks.problems import format_examples
from nnunetv2_msr.images.masks.segments import combine_sources

WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*"}
# The first match in a path may be its case: a directory, a file name, either up to a number, or a number.
CASE_CANDIDATES = (r"[^/]+(?=/)", r"[^/.]+(?=\.[^/]*$)", r"[^/]*\d(?=[^/]*$)", r"[^/\d]*\d+", r"\d+", r"[^\W_]+")
MAX_PROBED_TEMPLATES = 6


class PathPattern:
    """Matches a whole path below the searched directory. A field that is repeated has one value."""

    def __init__(self, text: str, field: str, field_expression: str = "[^/]+") -> None:
        """`field` is the one that `text` may have beside {case}."""
        self.text, self.fields = text, set[str]()
        expressions, parts = {"case": "[^/]+?", field: field_expression}, []
        for part in re.split(r"(\{\w*\}|\*\*/|\*\*|\*)", text.removeprefix("./")):
            if not re.fullmatch(r"\{\w*\}", part):
                parts.append(WILDCARDS.get(part) or re.escape(part))
            elif (name := part[1:-1]) not in expressions:
                raise UserError(f"--pattern {text} has {part}, but takes only {{case}}, {{{field}}}, * and **.")
            else:
                parts.append(f"(?P={name})" if name in self.fields else f"(?P<{name}>{expressions[name]})")
                self.fields.add(name)
        if "case" not in self.fields:
            raise UserError(f"--pattern {text} lacks {{case}}.")
        self.expression = re.compile("".join(parts))
        # Matches "CASE/PATH", to try a given value of {case}.
        self.case_expression = re.compile("(?P<case>[^/]+)/" + "".join(parts).replace("(?P<case>[^/]+?)", "(?P=case)"))

    def match_path(self, path: str, known_cases: Collection[str] = ()) -> re.Match[str] | None:
        """If {case} can be read in several ways, prefer the shortest of `known_cases`."""
        match = self.expression.fullmatch(path)
        if match is None or match["case"] in known_cases or not known_cases:
            return match
        start = match.start("case")
        cases = (path[start : token.end()] for token in TOKEN.finditer(path, start))
        matches = (self.case_expression.fullmatch(f"{case}/{path}") for case in cases if case in known_cases)
        return next(filter(None, matches), match)

    def match_sources(
        self, sources: Sequence[Source], known_cases: Collection[str] = ()
    ) -> list[tuple[Source, re.Match[str]]]:
        matches = [(source, match) for source in sources if (match := self.match_path(source.name, known_cases))]
        if not matches:
            examples = format_examples(source.name for source in sources) or "none"
            raise UserError(f"--pattern {self.text} matches no file. The paths are relative: {examples}.")
        return matches


def group_masks(matches: Sequence[tuple[Source, re.Match[str]]]) -> Pairing:
    """Group the matches of a pattern for masks by {case}."""
    pairing, parts_by_case = Pairing(), defaultdict(list)
    for source, match in matches:
        if "structure" in match.groupdict():
            parts_by_case[match["case"]].append((match["structure"], source))
        else:
            pairing.add(match["case"], source)
    for case, parts in parts_by_case.items():
        pairing.add(case, combine_sources(case, parts), [source for _, source in parts])
    return pairing


def _group_templates(sources: Sequence[Source], candidate: str) -> tuple[dict[str, list[Source]], set[str]]:
    """Return the sources of each template that most cases have, and the cases."""
    groups, cases = defaultdict(list), set()
    for source in sources:
        if match := re.search(candidate, source.name):
            cases.add(match[0])
            template = f"{source.name[: match.start()]}\0{source.name[match.end() :]}"
            template = template.replace(match[0], "\0") if len(match[0]) > 3 else template
            groups[template.replace("\0", "{case}")].append(source)
    return {template: group for template, group in groups.items() if 2 * len(group) > len(cases)}, cases


def _get_common_prefix(sequences: Sequence[list[str]]) -> list[str]:
    return [items[0] for items in takewhile(lambda items: len(set(items)) == 1, zip(*sequences, strict=False))]


def _merge_templates(templates: Sequence[str], field: str) -> str:
    """Replace the words in which `templates` differ with `field`, if that leaves {case}."""
    words = [re.split(r"([\W_])", template.replace("{case}", "\0")) for template in templates]
    prefix = _get_common_prefix(words)
    suffix = _get_common_prefix([own[len(prefix) :][::-1] for own in words])[::-1]
    merged = "".join([*prefix, f"{{{field}}}", *suffix]).replace("\0", "{case}")
    fits = len(templates) > 1 and "{case}" in merged and merged.count("/") == templates[0].count("/")
    return merged if fits else templates[0]


def suggest_import_pattern(sources: Sequence[Source], channel_names: Sequence[str]) -> str:
    """Return advice with an example that is derived from `sources`, which are all images and masks."""
    results = [_group_templates(sources, candidate) for candidate in CASE_CANDIDATES]
    candidates = [groups for groups, cases in results if len(groups) > 1 and len(cases) > 1]
    # The fewest templates that cover the most files.
    groups = min(candidates, key=lambda groups: (-sum(map(len, groups.values())), len(groups)), default={})
    masks = [template for template in groups if LABEL_WORD.search(template)]
    if not masks and groups:
        probed = list(groups)[:MAX_PROBED_TEMPLATES]
        non_masks = [template for template in probed if not count_label_maps(groups[template][:1])]
        masks = [template for template in groups if template not in non_masks]
    images = [template for template in groups if template not in masks]
    example = ["images/{case}.nii.gz", "labels/{case}.nii.gz"]
    if images and masks:
        image = _merge_templates(images, "channel") if len(channel_names) > 1 else images[0]
        example = [image, _merge_templates(masks, "structure")]
    elif groups:
        example = list(groups)[:2]
    return f"To pair other files, give the paths of the images and then of the masks, as in: {format_pattern(example)}"


def suggest_evaluate_pattern(references: Sequence[Source], predictions: Sequence[Source]) -> str:
    """Return advice with the templates under which the two sides share the most cases."""
    results = [
        [_group_templates(side, candidate) for side in (references, predictions)] for candidate in CASE_CANDIDATES
    ]
    best = max(results, key=lambda sides: len(sides[0][1] & sides[1][1]) if sides[0][0] and sides[1][0] else -1)
    example = []
    for (groups, _), sources in zip(best, (references, predictions), strict=True):
        templates = (
            [text for text in groups if LABEL_WORD.search(text)] or [*groups] or ["{case}" + sources[0].extension]
        )
        example.append(_merge_templates(templates, "structure"))
    return f"To pair other files, give the paths of the references and predictions, as in: {format_pattern(example)}"


def format_pattern(templates: Sequence[str]) -> str:
    return shlex.join(["--pattern", *templates])
