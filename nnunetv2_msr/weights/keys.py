"""Maps other projects' state dict keys to ours."""

import re
from collections.abc import Iterable
from typing import Any


def rename_key(key: str, rules: Iterable[tuple[str, Any]]) -> str:
    """Apply each regular expression substitution of `rules` in order."""
    for pattern, replacement in rules:
        key = re.sub(pattern, replacement, key)
    return key
