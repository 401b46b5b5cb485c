"""The prepared dataset on disk: raw pixels, embeddings and hashes per split, and one JSON index for the rest."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, batched, chain
from pathlib import Path
from typing import Any

import numpy as np

from hdgan.data.dataset import DatasetSplit, PreparedDataset
from hdgan.data.filtering import FailureLimit
from hdgan.data.images import BadImageError, load_square_image
from hdgan.data.records import SPLIT_NAMES, Record, SplitName
from hdgan.runtime.cache import DISK_FULL_HINT, compute_hash
from hdgan.runtime.errors import UserError
from hdgan.runtime.files import read_text
from hdgan.runtime.progress import make_progress_bar

IMAGES_PER_TASK = 16  # Amortizes the cost of passing work between threads.
MAX_THREADS = 16


def write_dataset(
    directory: Path, partition: dict[SplitName, list[Record]], limit: FailureLimit, size: int, squash: bool
) -> None:
    required_bytes, free_bytes = sum(map(len, partition.values())) * size * size * 3, shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise UserError(
            f"The prepared images need {required_bytes / 1e6:,.1f} MB, and {directory.parent} has "
            f"{free_bytes / 1e6:,.1f} MB free. {DISK_FULL_HINT}"
        )
    splits = {name: _write_split(directory / name, records, limit, size, squash) for name, records in partition.items()}
    if not splits["train"]["names"]:
        raise UserError("All usable images belong to the test split. Add the dataset's training images.")
    with (directory / "index.json").open("w", encoding="utf-8") as file:
        json.dump({"size": size, "report": vars(limit.report), **splits}, file)


def load_dataset(directory: Path, source_fingerprint: str) -> PreparedDataset:
    try:
        index = json.loads(read_text(directory / "index.json"))
        classes = sorted({label for name in SPLIT_NAMES for label in index[name]["labels"]} - {None})
        train, val, test = (_read_split(directory / name, index[name], index["size"], classes) for name in SPLIT_NAMES)
    except (FileNotFoundError, ValueError) as error:
        raise UserError(
            f"The prepared data in {directory} is damaged ({error}). Run `hdgan cache clear images`."
        ) from None
    report = index["report"]
    return PreparedDataset(
        key=compute_hash(train.key, test.key, *([val.key] if len(val) else [])),
        classes=classes,
        train=train,
        val=val if len(val) else None,
        test=test,
        source_fingerprint=source_fingerprint,
        **report,
    )


def _write_split(path: Path, records: list[Record], limit: FailureLimit, size: int, squash: bool) -> dict[str, Any]:
    split_hash, written_records, embedding_width = hashlib.sha256(), [], 0
    results = make_progress_bar(
        _decode_images(records, size, squash), f"Preparing {path.name} images", total=len(records), unit="image"
    )
    with path.with_suffix(".images").open("wb") as images, path.with_suffix(".embeddings").open("wb") as embeddings:
        for record, pixels in zip(records, results, strict=True):
            if isinstance(pixels, str):
                limit.add_failure(record, pixels)
                continue
            written_records.append(record)
            images.write(pixels)
            split_hash.update(pixels)
            split_hash.update(json.dumps([record.label, record.captions]).encode())
            if record.embeddings is not None:
                embedding_width, vectors = record.embeddings.shape[1], record.embeddings.astype("<f4").tobytes()
                embeddings.write(vectors)
                split_hash.update(vectors)
    path.with_suffix(".hashes").write_bytes(
        np.array([record.get_content_hash() for record in written_records], "<u8").tobytes()
    )
    return {
        "key": compute_hash(split_hash.hexdigest(), size),
        "names": [record.name for record in written_records],
        "labels": [record.label for record in written_records],
        "offsets": [0, *accumulate(len(record.captions) for record in written_records)],
        "captions": [caption for record in written_records for caption in record.captions],
        "embedding_width": embedding_width,
        "is_predefined": any(record.split == path.name for record in written_records),
    }


def _read_split(path: Path, index: dict[str, Any], size: int, classes: list[str]) -> DatasetSplit:
    names, captions, embedding_width = index["names"], index["captions"], index["embedding_width"]
    class_indices = {name: class_index for class_index, name in enumerate(classes)}
    shape = (len(names), size, size, 3)
    return DatasetSplit(
        key=index["key"],
        # An empty file cannot be mapped.
        images=np.memmap(path.with_suffix(".images"), np.uint8, "r", shape=shape)
        if names
        else np.empty(shape, np.uint8),
        names=names,
        labels=np.array([class_indices[label] for label in index["labels"]], np.int64) if classes else None,
        caption_offsets=np.array(index["offsets"], np.int64),
        captions=captions,
        embeddings=np.memmap(path.with_suffix(".embeddings"), "<f4", "r", shape=(len(captions), embedding_width))
        if embedding_width
        else None,
        image_hashes=np.fromfile(path.with_suffix(".hashes"), "<u8").reshape(len(names)),
        is_predefined=index["is_predefined"],
    )


def _decode_images(records: Sequence[Record], size: int, squash: bool) -> Iterator[bytes | str]:
    """Yield each record's pixels or its error message, in order.

    Pillow releases the GIL while it decodes and resizes, so threads suffice. The bounded buffer keeps memory
    constant and Ctrl-C responsive.
    """

    def decode_image(record: Record) -> bytes | str:
        assert record.image is not None
        try:
            return load_square_image(record.image, size, squash, record.box).tobytes()
        except BadImageError as error:
            return error.reason

    thread_count = min(os.process_cpu_count() or 1, MAX_THREADS)
    with ThreadPoolExecutor(thread_count) as pool:
        tasks = batched(records, IMAGES_PER_TASK)
        yield from chain.from_iterable(
            pool.map(lambda task: list(map(decode_image, task)), tasks, buffersize=2 * thread_count)
        )
