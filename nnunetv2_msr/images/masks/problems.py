"""Problems with input files, collected over all cases and printed by kind."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from typing import NamedTuple

from nnunetv2_msr.errors import UserError

MAX_EXAMPLES = 3


class ProblemKind(Enum):
    """Each value is the plural noun phrase that follows a count."""

    MISSING_FILE = "listed files that are missing"
    MISSING_MASK = "cases without a mask"
    UNPAIRED_MASK = "masks that belong to no single case"
    SEVERAL_MASKS = "cases with several masks"
    INVALID_IMAGE = "images that cannot be used"
    INVALID_MASK = "masks that cannot be used"
    GRID_MISMATCH = "files on another grid"
    UNCLEAR_ORIENTATION = "files whose orientation is unclear"
    SMOOTHED_MASK = "smoothed masks that are not binary"
    UNKNOWN_LABEL = "masks with unknown labels"
    MISSING_STRUCTURE = "structures that some cases lack"
    OVERLAP = "pairs of overlapping structures"
    DATASET = "problems of the data set"


PAIRING_KINDS = (ProblemKind.MISSING_MASK, ProblemKind.UNPAIRED_MASK, ProblemKind.SEVERAL_MASKS)


class Problem(NamedTuple):
    kind: ProblemKind
    text: str
    advice: str = ""  # printed once, however many problems have it


def format_examples(names: Iterable[str], limit: int = MAX_EXAMPLES) -> str:
    names = list(names)
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def _format_kinds(texts_by_kind: Mapping[ProblemKind, list[str]]) -> Iterable[str]:
    for kind, texts in texts_by_kind.items():
        yield from (f"- {text}" for text in texts[:MAX_EXAMPLES])
        if len(texts) > MAX_EXAMPLES:
            yield f"  ... and {len(texts) - MAX_EXAMPLES} more: {len(texts)} {kind.value} in all."


def raise_problems(heading: str, problems: Sequence[Problem]) -> None:
    """Raise a UserError with a count and examples of each kind, if there are any `problems`."""
    if problems:
        texts_by_kind = defaultdict(list)
        for problem in problems:
            texts_by_kind[problem.kind].append(problem.text)
        advice = dict.fromkeys(problem.advice for problem in problems if problem.advice)
        count = f"{len(problems)} problem{'s' * (len(problems) > 1)}"
        raise UserError("\n".join([f"{heading}, because of {count}:", *_format_kinds(texts_by_kind), *advice]))
