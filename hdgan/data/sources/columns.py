"""Selection of a table's columns by name, and parsing of their cells."""

import ast
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from hdgan.data import format1
from hdgan.data.config import DataConfig
from hdgan.data.path_names import SPLIT_ALIASES, split_words
from hdgan.data.records import SplitName
from hdgan.runtime.errors import UserError

Cells = Mapping[str, object]

# In order of preference, in lower case without punctuation or digits.
IMAGE_COLUMNS = ("filename", "file", "imagename", "imagefile", "imagepath", "filepath", "path", "image", "img")
FALLBACK_IMAGE_COLUMNS = ("imageid", "imgpath", "imgname", "photo", "picture", "key", "name", "imgid", "id")
LABEL_COLUMNS = ("label", "class", "category")
SPLIT_COLUMNS = ("split",)
CAPTION_WORDS = {"caption", "text", "prompt", "description", "sentence", "comment"}
FALLBACK_CAPTION_WORDS = {"title", "alt", "txt", "desc", "cap"}
# A column such as `caption_id` or `negative_prompt` is not a caption.
METADATA_WORDS = {"id", "number", "num", "no", "index", "idx", "count", "length", "score", "url", "file", "path"}
METADATA_WORDS |= {"language", "lang", "source", "type", "author", "token", "embedding", "negative"}
_STRING_LITERAL = re.compile(r"""((['"])(?:(?!\2)[^\\]|\\.)*+\2?)\s*,?""", re.DOTALL)


def find_columns(names: Sequence[str], kinds: Sequence[str]) -> list[str]:
    """Return the columns of the first of `kinds` that occurs. `Caption 1` and `captions` are of kind `caption`."""
    normalized = {name: _normalize_column(name) for name in names}
    for kind in kinds:
        if matched_columns := [name for name, letters in normalized.items() if letters in (kind, f"{kind}s")]:
            return matched_columns
    return []


def find_image_column(names: Sequence[str], config: DataConfig, location: object) -> str | None:
    if config.image_column in names:
        return config.image_column
    if matched_columns := find_columns(names, IMAGE_COLUMNS):
        return matched_columns[0]
    suffixed = [name for name in names if _normalize_column(name).endswith("filename")]
    if len(suffixed) > 1:
        raise UserError(
            f"{location} has several image columns: {', '.join(suffixed)}. "
            f"Select one with data.image_column='{suffixed[0]}'."
        )
    return next(iter(suffixed or find_columns(names, FALLBACK_IMAGE_COLUMNS)), None)


def list_caption_candidates(names: Sequence[str], config: DataConfig) -> list[str]:
    """Return the columns whose name suggests captions."""
    if config.caption_column:
        selected = [name for name in names if name.casefold() == config.caption_column.casefold()]
        return selected or find_columns(
            names, [_normalize_column(config.caption_column)] * config.caption_column.isalpha()
        )
    if config.reader_version == 1:
        return find_columns(names, format1.CAPTION_COLUMNS)
    words = {name: {word.removesuffix("s") for word in split_words(name.replace("#", " number "))} for name in names}
    for caption_words in (CAPTION_WORDS, FALLBACK_CAPTION_WORDS):
        if matched_columns := [
            name for name in names if words[name] & caption_words and not words[name] & METADATA_WORDS
        ]:
            return matched_columns
    return []


def find_caption_columns(
    names: Sequence[str], sample: Sequence[Cells], config: DataConfig, location: object
) -> list[str]:
    """Return one caption column or a numbered series of them. Raise UserError if the choice is ambiguous."""
    candidates = list_caption_candidates(names, config)
    if config.caption_column or config.reader_version == 1:
        return candidates
    # Numbers are captions only under an exact name, so `text_detected` never is.
    text_columns = [name for name in candidates if not _is_numeric_column(name, sample)]
    candidates = text_columns or [name for name in candidates if name.lower() in CAPTION_WORDS]
    if len({_normalize_column(name) for name in candidates}) > 1:
        raise UserError(
            f"{location} has several plausible caption columns: {', '.join(candidates)}. "
            f"Select one, for example with data.caption_column='{candidates[0]}'."
        )
    return candidates


def parse_captions(cell: object) -> list[str]:
    """Return the non-blank captions in a cell. Raise ValueError if it is not text or a list of texts."""
    if isinstance(cell, str):
        if not cell.startswith(("['", '["')):
            return [cell] if cell.strip() else []
        # pandas writes a list as its Python repr, or as NumPy's, which has no commas.
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            cell = ast.literal_eval(_STRING_LITERAL.sub(r"\1,", cell))
    captions = []
    for item in cell if isinstance(cell, list) else [cell]:
        if isinstance(item, dict):  # Such as an entry of `sentences` in Karpathy's JSON.
            item = next((item[key] for key in ("raw", "caption", "text") if key in item), item)
        if not isinstance(item, str | int | float | None):
            raise ValueError(f"a caption must be text or a list of texts, not {cell!r:.80}")
        if item is not None and item == item and str(item).strip():  # pandas writes a missing value as NaN.
            captions.append(str(item))
    return captions


def parse_split(cell: object) -> SplitName | None:
    """Return the split in a cell, or None if it is empty. Raise ValueError if it is unknown."""
    name = "" if cell is None else str(cell).strip().lower()
    if name == "restval":  # Karpathy's name for the COCO validation images that are used for training.
        return "train"
    if name and name not in SPLIT_ALIASES:
        raise ValueError(f"unknown split {cell!r:.40}. Use train, val or test")
    return SPLIT_ALIASES.get(name)


def has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))


def _normalize_column(name: str) -> str:
    return re.sub(r"[\W\d_]", "", name.lower())


def _is_numeric_column(name: str, sample: Sequence[Cells]) -> bool:
    """Test for a column of numbers or booleans."""
    values = [str(cells[name]).lower() for cells in sample if cells.get(name) not in (None, "", [])]
    return bool(values) and not any(has_letters(value) and value not in ("true", "false") for value in values)
