"""docs/environment.md lists exactly the environment variables that the source reads or sets."""

import ast
import re
from pathlib import Path

import nnunetv2

from doc_examples import CHECKOUT
from nnunetv2_msr.planning.request import ENV_PREFIX, ENV_SETTINGS

NAME = re.compile(r"nnUNet_\w+|[A-Z]{2,}_[A-Z_]*|[A-Z]{4,}")
# A statement with one of these words handles environment variables.
ENVIRONMENT_ACCESS = re.compile(r"environ\b|getenv|_env\(|VARIABLES? =|VISIBLE_DEVICES")


def find_variables(source):
    """Return the names among the strings and keywords of the simple statements that access the environment."""
    names = []
    for statement in ast.walk(ast.parse(source)) if ENVIRONMENT_ACCESS.search(source) else ():
        is_simple = isinstance(statement, ast.stmt) and not hasattr(statement, "body")
        for node in [statement] if is_simple else filter(None, [getattr(statement, "test", None)]):
            if ENVIRONMENT_ACCESS.search(ast.unparse(node)):
                names += [child.arg for child in ast.walk(node) if isinstance(child, ast.keyword)]
                names += [child.value for child in ast.walk(node) if isinstance(child, ast.Constant)]
    return {name for name in names if isinstance(name, str) and NAME.fullmatch(name)}


def test_the_table_matches_the_source():
    files = [CHECKOUT / "_nnunetv2_msr_hook.py", *(CHECKOUT / "nnunetv2_msr").rglob("*.py")]
    used = {name for file in files for name in find_variables(file.read_text(encoding="utf-8"))} - {"LAZY"}  # a value
    used |= {ENV_PREFIX + name for name in ENV_SETTINGS}
    first_cells = re.findall(r"^\| (`[^|]*)", (CHECKOUT / "docs/environment.md").read_text(encoding="utf-8"), re.M)
    documented = set(re.findall(r"`(\w+)\*?`", " ".join(first_cells)))
    assert used - documented == set()

    stock_files = ("training/logging/nnunet_logger.py", "utilities/find_objects.py")
    stock_source = "".join(Path(nnunetv2.__path__[0], name).read_text(encoding="utf-8") for name in stock_files)
    assert documented - used - set(re.findall(r"nnUNet_\w+", stock_source)) == set()
