"""Vocabulary coverage of captions, and the checks that reject captions with too many unknown tokens."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple

from hdgan.runtime.errors import UserError
from hdgan.runtime.progress import logger

MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
CAPTIONS_PER_CALL = 2048
MAX_QUOTED_TOKENS = 8


class TokenCoverage(NamedTuple):
    """An encoder's report on one caption."""

    unknown_tokens: Sequence[str] = ()  # The text that is missing from the vocabulary, punctuation excluded.
    truncated_count: int = 0  # Tokens past the encoder's window. They are dropped only with `truncate`.
    is_readable: bool = True  # False if the unknown tokens exceed the encoder's tolerance.


MeasureCoverage = Callable[[Sequence[str]], list[TokenCoverage]]


@dataclass
class CoverageSummary:
    """Counts of captions, with a description of the first of each kind."""

    caption_count: int = 0
    unknown_count: int = 0
    unreadable_count: int = 0
    long_count: int = 0
    first_unknown: str = ""
    first_unreadable: str = ""


def count_content_characters(text: str) -> int:
    """Count letters, digits and non-ASCII symbols such as emoji."""
    return sum(c.isalnum() or (not c.isascii() and unicodedata.category(c) == "So") for c in text)


def measure_by_characters(
    caption: str, unknown: Sequence[str], truncated_count: int, max_unknown_fraction: float
) -> TokenCoverage:
    """Return the coverage of a caption that is readable up to `max_unknown_fraction` of its content characters."""
    unknown = list(filter(count_content_characters, unknown))
    unknown_count = sum(map(count_content_characters, unknown))
    is_readable = not unknown or unknown_count <= max_unknown_fraction * count_content_characters(caption)
    return TokenCoverage(unknown, truncated_count, is_readable)


def summarize_coverage(measure_coverage: MeasureCoverage, captions: Sequence[str]) -> CoverageSummary:
    summary = CoverageSummary(len(captions))
    for batch in batched(captions, CAPTIONS_PER_CALL):
        for caption, coverage in zip(batch, measure_coverage(batch), strict=True):
            summary.long_count += coverage.truncated_count > 0
            if coverage.unknown_tokens:
                summary.unknown_count += 1
                summary.first_unknown = summary.first_unknown or _describe_caption(caption, coverage)
            if not coverage.is_readable:
                summary.unreadable_count += 1
                summary.first_unreadable = summary.first_unreadable or _describe_caption(caption, coverage)
    return summary


def check_training_coverage(summary: CoverageSummary, max_unreadable_fraction: float) -> None:
    if summary.unreadable_count > max_unreadable_fraction * summary.caption_count:
        raise UserError(
            f"The text encoder cannot read {summary.unreadable_count:,} of {summary.caption_count:,} captions, such as "
            f"{summary.first_unreadable}. Use text=minilm text.name={MULTILINGUAL_MODEL}, which is multilingual, or "
            f"text=word, which learns the dataset's words, or raise text.max_unreadable_fraction "
            f"(now {max_unreadable_fraction:g})."
        )


def check_prompt_coverage(summary: CoverageSummary) -> None:
    if summary.unreadable_count:
        raise UserError(
            f"This model's text encoder cannot read {summary.first_unreadable}. Use the words and the language of its "
            f"training captions, or train a model with text=minilm (English) or text.name={MULTILINGUAL_MODEL}."
        )


def log_coverage(summary: CoverageSummary, truncate: bool = False) -> None:
    if summary.unknown_count:
        logger.warning(
            "Captions with tokens that the text encoder does not know: %d of %d, such as %s.",
            *(summary.unknown_count, summary.caption_count, summary.first_unknown),
        )
    if summary.long_count and truncate:
        logger.warning("Captions truncated by text.truncate=true: %d of %d.", summary.long_count, summary.caption_count)


def _describe_caption(caption: str, coverage: TokenCoverage) -> str:
    tokens = list(dict.fromkeys(coverage.unknown_tokens))[:MAX_QUOTED_TOKENS]
    return f"{caption!r:.200} (unknown tokens: {', '.join(tokens):.200})"
