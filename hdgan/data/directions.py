"""Detection of captions that a horizontal flip would contradict."""

import re

import numpy as np

from hdgan.data.dataset import DatasetSplit

_DIRECTION_WORD_PATTERNS = (
    r"(?:left|right)(?:most|wards?|hand(?:ed)?|side)?",
    r"links|rechts|(?:link|recht)e[mnrs]?",  # German and Dutch
    r"gauche|droite",
    r"izquierd[ao]s?|derech[ao]s?|esquerd[ao]s?|direit[ao]s?",
    r"sinistr[ao]|destr[ao]",
    r"(?:с|на|в)(?:лев|прав)[ао]|(?:лев|прав)(?:ый|ая|ое|ой|ом|ую|ого|ые|ых)",  # noqa: RUF001
)
# Chinese, Japanese and Korean do not delimit these words.
_DIRECTION = re.compile(rf"(?<![^\W_])(?:{'|'.join(_DIRECTION_WORD_PATTERNS)})(?![^\W_])|[左右]|왼|오른|좌측|우측")


def find_directional_images(split: DatasetSplit) -> np.ndarray:
    """Return N booleans: True for each image with a caption that names left or right."""
    is_directional = np.fromiter((bool(_DIRECTION.search(text.lower())) for text in split.captions), bool)
    return np.logical_or.reduceat(is_directional, split.caption_offsets[:-1])
