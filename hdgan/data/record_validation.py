"""Validation of the records that a plugin's layout yields."""

from collections.abc import Iterable, Sequence

import numpy as np

from hdgan.data.records import SPLIT_NAMES, ImageFile, Record
from hdgan.runtime.errors import UserError


def validate_records(records: Iterable[Record], layout_name: str) -> list[Record]:
    """Return `records` as a list. Raise UserError if one is malformed, or if they are inconsistent."""
    records = list(records)
    for record in records:
        if not isinstance(record, Record):
            raise UserError(f"The layout {layout_name!r} must yield hdgan.Record objects; got {record!r:.80}.")
        if error := _get_field_error(record):
            raise UserError(f"The layout {layout_name!r} yielded an invalid record for {record.name!r:.200}: {error}.")
    if len({record.label is None for record in records}) > 1:
        raise UserError(f"The layout {layout_name!r} must set a label on all records or on none.")
    if len({None if record.embeddings is None else record.embeddings.shape[1] for record in records}) > 1:
        raise UserError(f"The layout {layout_name!r} must set embeddings of one dimension on all records or on none.")
    return records


def _get_field_error(record: Record) -> str | None:
    image, captions, embeddings = record.image, record.captions, record.embeddings
    if not isinstance(record.name, str):
        return "name must be a string"
    if not isinstance(image, ImageFile | None) and not (isinstance(image, np.ndarray) and image.dtype == np.uint8):
        return "image must be the result of context.find_image(name), or an H x W x 3 uint8 array"
    if isinstance(captions, str) or not isinstance(captions, Sequence) or not all(isinstance(c, str) for c in captions):
        return f"captions must be a list of strings; got {captions!r:.80}"
    if not isinstance(record.label, str | None):
        return f"label must be a string or None; got {record.label!r:.80}"
    if record.split not in (None, *SPLIT_NAMES):
        return f"split must be {', '.join(SPLIT_NAMES)} or None; got {record.split!r:.80}"
    if embeddings is not None and not (isinstance(embeddings, np.ndarray) and embeddings.ndim == 2):
        return "embeddings must be an array with one row per caption"
    return None
