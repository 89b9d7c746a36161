"""Files from the Hugging Face Hub."""

from pathlib import Path

from huggingface_hub import hf_hub_download

from nnunetv2_msr.errors import UserError


def download_file(repository: str, name: str) -> Path:
    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:  # the HTTP and Xet transports raise their own types when a connection breaks
        cause = next(iter(str(error).splitlines()), "")
        raise UserError(
            f"{repository} is not a local path, and downloading its {name} from Hugging Face failed "
            f"({type(error).__name__}: {cause}). Check the name and try again or, without a connection, download the "
            "file and give its path."
        ) from error
