"""The files of an output directory that a report replaces."""

import re
from pathlib import Path

from nnunetv2_msr.errors import UserError

PAGE_FILE, METHODS_FILE = "report.html", "methods.txt"
SIGNATURES = {
    PAGE_FILE: re.compile(rb"<dd>Made by nnunetv2_msr "),
    METHODS_FILE: re.compile(rb"\A[^\n]*Scores were computed with nnunetv2_msr \S+\n\Z"),
}
# Every file that a report may write to tables/ and figures/. An earlier run's are removed, and no others.
TABLE_KINDS = "dice|hd95|nsd|ranking|tests|structure_tests|structures|lesions|groups|paper|folds|cases"
OWN_FILES = {
    "tables": re.compile(rf"(models|splits|(cv|test|masks)_({TABLE_KINDS}))\.(csv|tex)"),
    "figures": re.compile(r"(cv|test|masks|setup)_(cases|boxes|groups|volumes|fractions|curves)_\d+\.(svg|pdf)"),
}


def _list_tables_and_figures(output_directory: Path) -> list[Path]:
    return [
        file
        for name, pattern in OWN_FILES.items()
        for file in sorted((output_directory / name).glob("*"))
        if pattern.fullmatch(file.name)
    ]


def check_output_directory(output_directory: Path, *, is_benchmark: bool) -> None:
    """Raise UserError if a report would replace a file that is not from an earlier report of the same command."""
    present = [file for name in SIGNATURES if (file := output_directory / name).exists()]
    unsigned = [file for file in present if not SIGNATURES[file.name].search(file.read_bytes())]
    files = _list_tables_and_figures(output_directory)
    if unsigned == present:
        conflicts = [*present, *files]
    else:  # an earlier report, whose METHODS_FILE may be edited, or whose PAGE_FILE an interruption left unwritten
        conflicts = [file for file in unsigned if file.name == PAGE_FILE]
        conflicts += [file for file in files if file.name.startswith("masks_") == is_benchmark]
    if conflicts:
        raise UserError(
            f"{conflicts[0]} would be replaced or deleted, and is not from an earlier report of "
            f"`{'benchmark' if is_benchmark else 'compare'}`. Choose another -o, or move the file away."
        )


def clear_directories(output_directory: Path) -> None:
    for name in OWN_FILES:
        (output_directory / name).mkdir(parents=True, exist_ok=True)
    for file in _list_tables_and_figures(output_directory):
        file.unlink()
