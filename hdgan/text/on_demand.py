"""Caption embeddings that are computed when a batch first needs them."""

import secrets
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from hdgan.runtime.progress import logger

MIN_REQUEST_SIZE, MAX_REQUEST_SIZE = 128, 2048  # Captions per call of the encoder. Fewer would be inefficient.
MISSING_LOCATION = -1


class OnDemandEmbeddings:
    """A read-only M x dim array, indexed along its first axis, whose rows are computed on first access.

    `encode` must be batch-invariant, so that no row depends on the order of access. Each instance appends its results
    to its own file in `directory`, and maps the files of earlier instances, so processes need no lock.
    """

    def __init__(
        self, captions: Sequence[str], dim: int, encode: Callable[[list[str]], np.ndarray], directory: Path
    ) -> None:
        caption_ids: dict[str, int] = {}
        self._caption_ids = np.array([caption_ids.setdefault(caption, len(caption_ids)) for caption in captions])
        self._distinct_captions, self._dim, self._encode = list(caption_ids), dim, encode
        # The checksum covers the other fields. It identifies records that a crash left incomplete.
        self._record_type = np.dtype([("checksum", "<u4"), ("caption_id", "<u4"), ("embedding", "<f4", dim)])
        self._path: Path | None = directory / f"{secrets.token_hex(8)}.records"  # None after a failed write.
        self._lock = threading.Lock()
        self.encoding_seconds = 0.0

        # Chunk 0 maps this instance's file. Each caption's location is a chunk index and a record index.
        self._chunks = [np.empty(0, self._record_type)]
        self._locations = np.full((len(caption_ids), 2), MISSING_LOCATION)
        for path in sorted(directory.glob("*.records")):
            records = self._map_records(path)
            valid_indices = np.flatnonzero(records["checksum"] == _compute_checksums(records))
            self._set_locations(records["caption_id"][valid_indices], len(self._chunks), valid_indices)
            self._chunks.append(records)

    def __len__(self) -> int:
        return len(self._caption_ids)

    def __getitem__(self, indices: Any) -> np.ndarray:
        caption_ids = self._caption_ids[indices]
        with self._lock:
            self._compute_missing(np.unique(caption_ids))
            chunk_indices, record_indices = np.moveaxis(self._locations[caption_ids], -1, 0)
            embeddings = np.empty((*np.shape(caption_ids), self._dim), np.float32)
            for chunk_index in np.unique(chunk_indices):
                mask = chunk_indices == chunk_index
                embeddings[mask] = self._chunks[chunk_index]["embedding"][record_indices[mask]]
        return embeddings

    def _compute_missing(self, caption_ids: np.ndarray) -> None:
        missing_ids = caption_ids[self._locations[caption_ids, 0] == MISSING_LOCATION]
        if not len(missing_ids):
            return
        start_time = time.perf_counter()
        if len(missing_ids) < MIN_REQUEST_SIZE:  # Complete the request with captions that later batches will need.
            other_ids = np.flatnonzero(self._locations[:, 0] == MISSING_LOCATION)[:MIN_REQUEST_SIZE]
            missing_ids = np.concatenate([missing_ids, np.setdiff1d(other_ids, missing_ids)])[:MIN_REQUEST_SIZE]
        for request in batched(missing_ids.tolist(), MAX_REQUEST_SIZE):
            records = np.empty(len(request), self._record_type)
            records["caption_id"] = request
            records["embedding"] = self._encode([self._distinct_captions[caption_id] for caption_id in request])
            records["checksum"] = _compute_checksums(records)
            self._store_records(records)
        self.encoding_seconds += time.perf_counter() - start_time

    def _store_records(self, records: np.ndarray) -> None:
        """Append `records` to this instance's file. If that fails, keep them in memory, so that training continues."""
        offset = len(self._chunks[0])
        if self._path:
            try:
                with self._path.open("r+b" if offset else "xb") as file:  # It fails if the cache was cleared.
                    file.seek(offset * records.itemsize)
                    file.write(records.tobytes())
                self._chunks[0] = self._map_records(self._path)
            except OSError as error:
                logger.warning("Cannot write %s (%s). Further embeddings stay in memory.", self._path, error.strerror)
                self._path = None
            else:
                self._set_locations(records["caption_id"], 0, offset + np.arange(len(records)))
                return
        self._set_locations(records["caption_id"], len(self._chunks), np.arange(len(records)))
        self._chunks.append(records)

    def _set_locations(self, caption_ids: np.ndarray, chunk_index: int, record_indices: np.ndarray) -> None:
        self._locations[caption_ids, 0], self._locations[caption_ids, 1] = chunk_index, record_indices

    def _map_records(self, path: Path) -> np.ndarray:
        if record_count := path.stat().st_size // self._record_type.itemsize:  # An empty file cannot be mapped.
            return np.asarray(np.memmap(path, self._record_type, "r", shape=record_count))
        return np.empty(0, self._record_type)


def _compute_checksums(records: np.ndarray) -> np.ndarray:
    payloads = records.view(np.uint8).reshape(len(records), records.itemsize)[:, 4:]
    return np.fromiter((zlib.crc32(payload.data) for payload in payloads), np.uint32, len(records))
