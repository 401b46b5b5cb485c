"""Caption cleaning, and removal of the records that cannot be used."""

import posixpath
from collections.abc import Iterable
from dataclasses import replace

from hdgan.data.captions import MAX_CAPTION_CHARACTERS, NUL_ERROR, clean_caption
from hdgan.data.config import DataConfig
from hdgan.data.read_report import ReadReport
from hdgan.data.records import Record
from hdgan.runtime.errors import UserError

MAX_FAILED_FRACTION = 0.05
SMALL_DATASET_FAILURES = 3  # Allowed regardless of the fraction, up to a quarter of the records.


class FailureLimit:
    """Reports unusable records, and raises UserError when their count suggests a wrong or incomplete directory."""

    def __init__(self, report: ReadReport, record_count: int) -> None:
        self.report, self.record_count = report, record_count
        self.failures: list[str] = []

    def add_failure(self, record: Record, reason: str) -> None:
        self.report.skip_image(record.name, reason, len(record.captions))
        self.failures.append(self.report.skipped_images[-1])
        limit = max(MAX_FAILED_FRACTION * self.record_count, min(SMALL_DATASET_FAILURES, self.record_count // 4))
        if len(self.failures) > limit:
            raise UserError(
                f"More than {MAX_FAILED_FRACTION:.0%} of the {self.record_count:,} images cannot be used, such as "
                f"{'; '.join(self.failures[:3])}. Check that the directory is complete, or remove those images."
            )


def filter_records(
    records: Iterable[Record], config: DataConfig, report: ReadReport
) -> tuple[list[Record], FailureLimit]:
    """Return the usable records with cleaned captions, in an order that is independent of the layout."""
    ordered = sorted(records, key=lambda record: (*get_sort_key(record), record.name))
    if not ordered:
        raise UserError(f"{config.path} contains no captioned images. Check that the directory is complete.")
    limit, valid_records = FailureLimit(report, len(ordered)), []
    for record in ordered:
        if error := record.error or _get_caption_error(record, config):
            limit.add_failure(record, error)
            continue
        record = _clean_captions(record, report)
        if error := _get_skip_reason(record):
            limit.add_failure(record, error)
        else:
            valid_records.append(record)
    return valid_records, limit


def get_sort_key(record: Record) -> tuple[str, str]:
    return record.label or "", posixpath.basename(record.name)


def _get_caption_error(record: Record, config: DataConfig) -> str | None:
    for caption in record.captions:
        if "\0" in caption and config.reader_version > 1:
            return f"its caption {NUL_ERROR}"
        if len(caption) > MAX_CAPTION_CHARACTERS:
            return f"a caption is over the limit of {MAX_CAPTION_CHARACTERS:,} characters"
    return None


def _clean_captions(record: Record, report: ReadReport) -> Record:
    captions = [caption for caption in map(clean_caption, record.captions) if caption]
    report.skip_captions(record.name, "empty caption", len(record.captions) - len(captions))
    if record.embeddings is not None:  # A few COCO images have a sixth caption, which has no embedding.
        report.skip_captions(record.name, "no precomputed embedding", len(captions[len(record.embeddings) :]))
        captions = captions[: len(record.embeddings)]
    return record if captions == record.captions else replace(record, captions=captions)


def _get_skip_reason(record: Record) -> str | None:
    if record.image is None:
        return "the image is missing"
    if not record.captions:
        return "no caption"
    if record.embeddings is not None and len(record.embeddings) != len(record.captions):
        return f"{len(record.captions)} captions for {len(record.embeddings)} embeddings"
    return None
