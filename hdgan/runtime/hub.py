"""Fetching data files, never code or pickles, from the Hugging Face Hub."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hdgan.runtime.errors import UserError, summarize_error
from hdgan.runtime.progress import is_interactive

DATA_FILE_PATTERNS = ("*.json", "*.txt", "*.model", "*.safetensors")


def download_repository(name: str, revision: str | None = None, patterns: Sequence[str] = DATA_FILE_PATTERNS) -> Path:
    """Return the local directory of the repository `name`, named by its commit. A cached commit needs no network."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class DelayedProgressBar(tqdm):
        """Appears only for a download, not for a cache lookup, and never in redirected output."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": 2} | ({} if is_interactive() else {"disable": True}))

    try:
        return Path(
            snapshot_download(name, revision=revision, allow_patterns=list(patterns), tqdm_class=DelayedProgressBar)
        )
    except Exception as error:  # The client's errors come from several HTTP libraries and have no common base class.
        raise UserError(
            f"Could not get {name!r} from the Hugging Face Hub. Check the name and the network. "
            f"({summarize_error(error)})"
        ) from error
