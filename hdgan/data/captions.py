"""Normalization and comparison of captions."""

import re
import unicodedata
from collections.abc import Sequence

MAX_CAPTION_CHARACTERS = 2000
NUL_ERROR = "contains NUL characters, which indicate UTF-16 or another encoding. Save the file as UTF-8"

# Control characters, lone surrogates, a BOM, and U+FFFD, which replaces a space in CUB's captions.
_INVALID_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufeff\ufffd]")


def clean_caption(text: str) -> str:
    """Return `text` as one NFC line with single spaces. Case and punctuation are unchanged."""
    if text.isascii() and text.isprintable() and "  " not in text:  # The common case, several times faster.
        return text.strip()
    cleaned = " ".join(unicodedata.normalize("NFC", _INVALID_CHARACTERS.sub(" ", text)).split())
    return text if cleaned == text else cleaned  # Most are clean, and need no second copy in memory.


def have_same_text(first: Sequence[str], second: Sequence[str]) -> bool:
    """Test whether two lists of captions are equal after cleaning, apart from their order or their line breaks."""
    first, second = ([*filter(None, map(clean_caption, captions))] for captions in (first, second))
    return set(first) == set(second) or " ".join(first) == " ".join(second)
