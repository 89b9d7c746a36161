"""Assigns cases to patients: by a pattern, from patients.json, or inferred from the case names."""

import os
import random
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from nnunetv2_msr.datasets.paths import find_dataset_directory
from nnunetv2_msr.errors import UserError
from nnunetv2_msr.utils.files import read_json, write_json
from nnunetv2_msr.utils.settings import parse_value

PATIENTS_FILE = "patients.json"  # maps each case to its patient
DATASET_VARIABLES = ("nnUNet_raw", "nnUNet_preprocessed")
FOLD_COUNT = 5
SEPARATORS = "-_. "
# A hash or a code such as A1D0Q7 is one number.
NUMBER = r"(?<![a-z\d])(?:(?=[a-f]*\d)[a-f\d]{8,}|(?:[a-z]\d){3,})(?![a-z\d])|\d+"
PATIENT_WORDS = "patient|pat|pt|pid|subject|subj|sub|participant|animal|mouse"
SCAN_WORDS = "frame|slice|ses|session|visit|phase|timepoint|tp|followup|day|week|month|run|echo|tile|patch"
SITE_WORDS = "site|center|centre|hospital|clinic|institution|vendor|scanner|cohort|batch|dataset|task|tcia|brats"
PATIENT_FIELD = re.compile(rf"(?i)(?<![a-z])(?:{PATIENT_WORDS})(?:[-_ ]?id)?(?:[-_ ][a-z]*?)?(?:{NUMBER})")
SCAN_FIELD = re.compile(rf"(?i)[-_. ]?(?<![a-z])(?:{SCAN_WORDS})[-_ ]?\d+")
# In BraTS19_2013_10_1, the year is the site.
SITE_FIELD = re.compile(rf"(?i)(?<![a-z])(?:{SITE_WORDS})(?:\d+(?:_2013)?|[-_ ]\d\d?(?=[-_ ])|[-_ ]?[a-z](?![a-z]))")
MAX_CASES_PER_CODE = 10  # a single code that prefixes more names, such as LUNG1, names a collection
MAX_CASES_PER_WORD = 30  # a word that prefixes more names, such as liver, names a collection
MISREAD_NAMES_ADVICE = "If the names were misread, add --patient PATTERN, or --patient '.+' for independent cases."


def _find_numbers(stem: str) -> list[re.Match[str]]:
    """Find the numbers in `stem`, except those of site fields."""
    return list(re.finditer(NUMBER, SITE_FIELD.sub(lambda site: "_" * len(site[0]), stem), re.IGNORECASE))


def _group_by_number(stems: Sequence[str], index: int = 0) -> dict[str, str]:
    """Truncate each stem after its number at `index`, or after a later number if that one is constant."""
    patients = {stem: stem for stem in stems}
    by_prefix: dict[str, list[str]] = defaultdict(list)
    for stem in stems:
        if numbers := _find_numbers(stem)[index:]:
            by_prefix[stem[: numbers[0].start()]].append(stem)
            patients[stem] = stem[: numbers[0].end()]
    are_words_patients = len(by_prefix) >= FOLD_COUNT and max(map(len, by_prefix.values())) <= MAX_CASES_PER_WORD
    for prefix, group in by_prefix.items():
        codes = {patients[stem] for stem in group}
        is_collection = len(by_prefix) < FOLD_COUNT and (len(group) > MAX_CASES_PER_CODE or len(group) == len(stems))
        if is_collection and len(codes) == 1 and codes.isdisjoint(group):  # LUNG1-001, LUNG1-002
            patients |= _group_by_number(group, index + 1)
        elif are_words_patients and codes == set(group) and prefix and not SITE_FIELD.search(prefix):  # smith_1
            patients |= dict.fromkeys(group, prefix.rstrip(SEPARATORS)) if len(group) > 1 else {}
    return patients


def guess_patients(cases: Sequence[str]) -> dict[str, str]:
    """Infer patients from case names, as docs/splits.md describes. Ambiguous cases are grouped."""
    patients, stems = {}, {}
    for case in cases:
        if field := PATIENT_FIELD.search(case):
            patients[case] = "_".join([*SITE_FIELD.findall(case[: field.start()]), field[0]])
        else:
            stems[case] = SCAN_FIELD.sub("", case).strip(SEPARATORS) or case
    groups = _group_by_number(sorted(set(stems.values())))
    return {case: patients.get(case) or groups[stems[case]] for case in cases}


def _complete_patients(cases: Sequence[str], recorded: Mapping[str, str]) -> dict[str, str]:
    """Infer the patients that are not `recorded`. An entry equal to its case name counts as not recorded."""
    guesses, case_counts = guess_patients(sorted({*cases, *recorded})), Counter(recorded.values())
    stated = {case: patient for case, patient in recorded.items() if patient != case or case_counts[patient] > 1}
    by_guess = {guesses[case]: patient for case, patient in stated.items()}
    return {case: stated.get(case) or by_guess.get(guesses[case], guesses[case]) for case in cases}


def find_patients(
    cases: Sequence[str], pattern: str | None, recorded: Mapping[str, str] | None = None
) -> dict[str, str]:
    """Map each case to its patient.

    Args:
        cases: The case names.
        pattern: A regular expression whose first group, or else whole match, is the patient.
        recorded: The content of patients.json, used if `pattern` is None. Other cases are inferred from their names.
    """
    if pattern is None:
        return _complete_patients(cases, recorded or {})
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise UserError(f"The patient pattern {pattern!r} is not a valid regular expression: {error}.") from None
    patients = {case: (match := expression.search(case)) and match[min(expression.groups, 1)] for case in cases}
    if unmatched := [case for case, patient in patients.items() if not patient]:
        raise UserError(
            f"The patient pattern {pattern!r} does not match {len(unmatched)} cases, such as {unmatched[0]}."
        )
    return {case: str(patient) for case, patient in patients.items()}


def merge_copies(patients: Mapping[str, str], copies: Mapping[str, str]) -> dict[str, str]:
    """Merge the patients that share a scan. `copies` maps a duplicate case to its original."""
    merged = dict(patients)
    for pair in copies.items():
        if merged.keys() >= set(pair):
            kept, removed = sorted(merged[case] for case in pair)
            merged = {case: kept if patient == removed else patient for case, patient in merged.items()}
    return merged


def find_dataset_directories(dataset: str) -> list[Path]:
    """Find `dataset` in nnUNet_raw and nnUNet_preprocessed. A cluster may have only the latter."""
    directories = []
    for variable in DATASET_VARIABLES:
        with suppress(UserError):
            directories.append(find_dataset_directory(variable, dataset))
    return directories or [find_dataset_directory(DATASET_VARIABLES[0], dataset)]


def read_patients(dataset_name: str) -> dict[str, str]:
    for root in filter(None, map(os.environ.get, DATASET_VARIABLES)):
        if (file := Path(root, dataset_name, PATIENTS_FILE)).exists():
            return parse_value(read_json(file), dict[str, str], f"patients in {file}")
    return {}


def write_patients(directory: Path, patients: Mapping[str, str], *, is_declared: bool) -> None:
    """Write patients.json. Declared patients get a prefix if one equals its case name, which would be ignored."""
    prefix = "patient " if is_declared and any(case == patient for case, patient in patients.items()) else ""
    write_json(directory / PATIENTS_FILE, {case: prefix + patient for case, patient in patients.items()})


def describe_patients(cases: Sequence[str], patients: Mapping[str, str]) -> str:
    case_counts = Counter(patients[case] for case in cases)
    largest = [case for patient, _ in case_counts.most_common(1) for case in cases if patients[case] == patient]
    example = f" (one has {len(largest)}, such as {largest[0]} and {largest[-1]})" if len(largest) > 1 else ""
    return f"{len(cases)} training cases of {len(case_counts)} patients{example}"


def find_shared_patients(
    first: Sequence[str], second: Sequence[str], patients: Mapping[str, str]
) -> list[tuple[str, str]]:
    """Return pairs of a case of `second` and a case of `first` that have the same patient."""
    seen = {patients[case]: case for case in first}
    return [(case, seen[patients[case]]) for case in second if patients[case] in seen]


def sample_patients(cases: Sequence[str], patients: Mapping[str, str], amount: float, seed: int) -> list[str]:
    """Return the cases of a random fraction (`amount` < 1) or count of patients. Samples of one `seed` are nested."""
    order = sorted({patients[case] for case in cases})
    random.Random(seed).shuffle(order)
    chosen = set(order[: max(round(amount * len(order) if amount < 1 else amount), 1)])
    return [case for case in cases if patients[case] in chosen]
