"""Reading captions and text embeddings from files and datasets."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hdgan.data.safe_pickle import load_pickle
from hdgan.inference.pipeline import TextToImagePipeline
from hdgan.runtime.errors import UserError
from hdgan.runtime.files import read_text
from hdgan.text.embeddings import embed_split


def read_captions(path: Path) -> list[str]:
    """Return one caption per non-blank line of the file `path`."""
    captions = [line.strip() for line in read_text(path).split("\n") if line.strip()]
    if not captions:
        raise UserError(f"{path} contains no captions. Write one on each line.")
    return captions


def read_embeddings(path: Path) -> Tensor:
    """Return N x D embeddings from a .npy or .pickle file of an array whose last axis has the length D."""
    try:
        is_pickle = path.suffix.lower() == ".pickle"
        array = np.asarray(load_pickle(path)) if is_pickle else np.lib.format.open_memmap(path, "r")
        embeddings = torch.from_numpy(array.reshape(-1, array.shape[-1]).astype(np.float32))
    except (ValueError, IndexError, TypeError) as error:
        raise UserError(f"{path} is not a .npy array or a .pickle of numbers: {error}") from None
    if not embeddings.numel() or not embeddings.isfinite().all():
        raise UserError(f"{path} is empty, or contains values that are not finite.")
    return embeddings


def read_test_split(model: TextToImagePipeline, path: str) -> tuple[list[str], Tensor, list[dict[str, str]]]:
    """Return each test image's first caption, its embedding, and its manifest fields `source_image` and `class`."""
    # Imported here, so that generating from captions does not import every dataset reader.
    from hdgan.data.prepare import prepare_dataset, with_dataset_path

    dataset = prepare_dataset(with_dataset_path(model.data, path), model.scales[-1])
    split = dataset.test
    if not len(split):
        raise UserError(f"{path} has no test images. Pass captions or --embeddings instead.")
    caption_indices = split.caption_offsets[:-1]
    captions = [split.captions[index] for index in caption_indices]
    manifest_fields = [
        {"source_image": name} | ({} if split.labels is None else {"class": dataset.classes[split.labels[index]]})
        for index, name in enumerate(split.names)
    ]
    if not model.encoder.can_encode_text:
        embeddings = torch.from_numpy(embed_split(model.encoder, split, model.hardware)[caption_indices]).float()
    else:
        embeddings = model.encode(captions, strict=False)
    return captions, embeddings, manifest_fields
