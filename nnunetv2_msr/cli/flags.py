"""Translates the Python parameters in a message into command-line flags.

Code below `cli/` writes a parameter in backticks, with its value if it has one: `output`, `orientation='RAS'`.
"""

import logging
import re

# A key with a value is a switch, and matches only that value.
FLAGS = {
    "output": "-o",
    "output_format": "--output_format",
    "device": "-device",
    "previous_stage": "-prev_stage_predictions",
    "orientation": "--orientation",
    "template": "--template",
    "postprocess": "--postprocess",
    "precision": "--precision",
    "mirror": "--mirror_axes",
    "step_size": "-step_size",
    "parts": "-num_parts",
    "part": "-part_id",
    "readers": "-npp",
    "writers": "-nps",
    "accept_unfamiliar=True": "--accept_unfamiliar",
    "assume_new=True": "--assume_new",
    "check_intensities=False": "--skip_intensity_check",
    "consecutive_labels=True": "--consecutive_labels",
    "postprocess=True": "--postprocess",
    "save_probabilities=True": "--save_probabilities",
    "save_uncertainty=True": "--save_uncertainty",
    "resume=True": "--continue_prediction",
}
PARAMETER = re.compile(r"`(?P<text>(?P<name>\w+)(?:=(?P<value>[^`]+))?)`")


def _translate_match(match: re.Match[str]) -> str:
    if match["text"] in FLAGS:
        return FLAGS[match["text"]]
    if match["name"] in FLAGS:
        return " ".join([FLAGS[match["name"]], match["value"].strip("'")])
    return match[0]


def translate_parameters(message: str) -> str:
    """Return `message` with a flag in place of each parameter that has one."""
    return PARAMETER.sub(_translate_match, message)


class FlagFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return translate_parameters(super().formatMessage(record))
