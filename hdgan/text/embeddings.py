"""The cached embeddings of a split's captions."""

import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict
from itertools import batched
from pathlib import Path

import numpy as np

from hdgan.data.dataset import DatasetSplit
from hdgan.runtime.cache import compute_hash, get_entry_path, get_or_build
from hdgan.runtime.files import read_json, write_json
from hdgan.runtime.hardware import Hardware
from hdgan.runtime.progress import logger, make_progress_bar
from hdgan.text.config import TextConfig
from hdgan.text.coverage import CoverageSummary, check_training_coverage, log_coverage, summarize_coverage
from hdgan.text.encoder import TextEncoder
from hdgan.text.on_demand import OnDemandEmbeddings

EMBEDDINGS_FILE, COVERAGE_FILE = "embeddings.npy", "coverage.json"
CAPTIONS_PER_CALL = 2048  # An encoder divides them into batches.
MAX_EAGER_CAPTIONS = 4096  # More than these are computed on demand, where that is supported.


def embed_split(
    encoder: TextEncoder, split: DatasetSplit, hardware: Hardware, config: TextConfig | None = None
) -> np.ndarray | OnDemandEmbeddings:
    """Return M x dim memory-mapped embeddings, one row for each of `split.captions`.

    The rows may be computed on demand, which does not change their values. Training passes its `config`, whose limit
    on unreadable captions is then enforced; otherwise they are only logged.
    """
    if (stored_embeddings := encoder.get_stored_embeddings(split)) is not None:
        return stored_embeddings
    captions_key = compute_hash(encoder.key, split.captions)
    summary = _get_coverage(encoder, split.captions, captions_key)
    if config:
        check_training_coverage(summary, config.max_unreadable_fraction)
    truncate = bool(config and config.truncate and summary.long_count)
    key = compute_hash(captions_key, hardware.precision, truncate)

    def supports_on_demand() -> bool:
        return hardware.device.type == "cpu" and encoder.supports_on_demand

    def encode_captions(captions: list[str]) -> np.ndarray:
        with hardware.autocast():
            return encoder.encode(captions, batch_invariant=supports_on_demand(), truncate=truncate).numpy()

    def write_entry(directory: Path) -> None:
        log_coverage(summary, truncate)
        _write_embeddings(split.captions, encoder.dim, encode_captions, directory / EMBEDDINGS_FILE)

    if (
        len(split.captions) > MAX_EAGER_CAPTIONS
        and os.environ.get("WORLD_SIZE", "1") == "1"  # Several processes would each compute most rows.
        and not get_entry_path("embeddings", key).is_dir()
        and supports_on_demand()
    ):
        directory = get_or_build(
            "embeddings", compute_hash(key, "on demand"), lambda _: log_coverage(summary, truncate)
        )
        if config:
            logger.info("Captions are embedded and cached as batches need them, which slows the first steps.")
        return OnDemandEmbeddings(split.captions, encoder.dim, encode_captions, directory)
    return np.load(get_or_build("embeddings", key, write_entry) / EMBEDDINGS_FILE, mmap_mode="r")


def _get_coverage(encoder: TextEncoder, captions: list[str], captions_key: str) -> CoverageSummary:
    """The summary is cached, so that a run with cached embeddings does not load the encoder."""

    def write_entry(directory: Path) -> None:
        write_json(directory / COVERAGE_FILE, asdict(summarize_coverage(encoder.measure_coverage, captions)))

    directory = get_or_build("embeddings", compute_hash(captions_key, "coverage"), write_entry)
    return CoverageSummary(**read_json(directory / COVERAGE_FILE))


def _write_embeddings(captions: list[str], dim: int, encode: Callable[[list[str]], np.ndarray], path: Path) -> None:
    """Write a .npy file with ordinary writes: on a full disk, writing to a memory map raises SIGBUS."""
    indices = defaultdict(list)
    for index, caption in enumerate(captions):
        indices[caption].append(index)
    # Sorting by word count minimizes padding.
    distinct_captions = sorted(indices, key=lambda caption: (len(caption.split()), len(caption)))
    bar = make_progress_bar(None, "Embedding captions", total=len(distinct_captions), unit="caption")
    with path.open("wb") as file, bar:
        header = {"descr": "<f4", "fortran_order": False, "shape": (len(captions), dim)}
        np.lib.format.write_array_header_1_0(file, header)
        header_bytes = file.tell()
        for batch in batched(distinct_captions, CAPTIONS_PER_CALL):
            for caption, embedding in zip(batch, encode(list(batch)).astype("<f4"), strict=True):
                for index in indices[caption]:
                    file.seek(header_bytes + index * embedding.nbytes)
                    file.write(embedding.tobytes())
            bar.update(len(batch))
