"""Caption-to-image retrieval accuracy of each text encoder on the test split.

    python benchmarks/retrieval.py PATH minilm word char_cnn_rnn

Every encoder is frozen and gets the same probe: one Linear per tower, fitted on the training split with the
ranking loss. The image features are those of ResNet-18, on which `word` and `char_cnn_rnn` also train.
"""

import argparse
import time
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hdgan.data.config import DataConfig
from hdgan.data.dataset import DatasetSplit, PreparedDataset
from hdgan.data.prepare import prepare_dataset
from hdgan.runtime.hardware import Hardware
from hdgan.runtime.tuning import keep_freed_memory
from hdgan.text.config import TextConfig
from hdgan.text.embeddings import embed_split
from hdgan.text.image_features import extract_image_features
from hdgan.text.ranking import LookupTable, train_ranking
from hdgan.text.registry import build_encoder

COLORS = ("red", "orange", "yellow", "blue", "purple", "pink", "white")


def compute_probe_scores(dataset: PreparedDataset, images: list[Tensor], embeddings: list[Tensor]) -> Tensor:
    """Return test captions x test images cosines. `images` and `embeddings` each hold a train and a test tensor."""
    torch.manual_seed(0)
    embeddings = [(vectors - embeddings[0].mean(dim=0)) / embeddings[0].std() for vectors in embeddings]
    image_map, text_map = (nn.Linear(tensors[0].shape[1], 256, bias=False) for tensors in (images, embeddings))
    towers = nn.Sequential(LookupTable(images[0]), image_map), nn.Sequential(LookupTable(embeddings[0]), text_map)
    train_ranking(*towers, dataset.train, steps=1500)
    return (F.normalize(text_map(embeddings[1])) @ F.normalize(image_map(images[1])).T).detach()


def compute_retrieval_metrics(scores: Tensor, split: DatasetSplit) -> list[float]:
    """Return recall at 1, recall at 10, and the fraction of captions whose top image is of their class."""
    image_indices = torch.from_numpy(np.repeat(np.arange(len(split)), np.diff(split.caption_offsets)))
    top_indices, groups = scores.topk(min(10, len(split))).indices, torch.tensor(split.groups)
    hits = (
        top_indices[:, 0] == image_indices,
        (top_indices == image_indices[:, None]).any(dim=1),
        groups[top_indices[:, 0]] == groups[image_indices],
    )
    return [hit.float().mean().item() for hit in hits]


def compute_color_accuracy(dataset: PreparedDataset, embeddings: list[Tensor]) -> float:
    """Return the accuracy of a linear probe for the color, on the captions that name exactly one."""
    probe_data = []
    for split, vectors in zip((dataset.train, dataset.test), embeddings, strict=True):
        has_color = torch.tensor([[color in caption.split() for color in COLORS] for caption in split.captions])
        has_one_color = has_color.sum(dim=1) == 1
        probe_data.append((F.pad(vectors[has_one_color], (0, 1), value=1).double(), has_color[has_one_color].double()))
    (train, train_colors), (test, test_colors) = probe_data
    weights = torch.linalg.solve(train.T @ train + torch.eye(train.shape[1]), train.T @ train_colors)
    return ((test @ weights).argmax(dim=1) == test_colors.argmax(dim=1)).double().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path")
    parser.add_argument("encoders", nargs="+")
    args = parser.parse_args()
    keep_freed_memory()
    hardware, dataset = Hardware.resolve(), prepare_dataset(DataConfig(path=args.path), 64)
    # Extracted together, so that both splits are standardized with the same statistics.
    pixels = np.concatenate([dataset.train.images, dataset.test.images])
    combined_split = replace(dataset.train, images=pixels, names=dataset.train.names + dataset.test.names)
    images = list(
        extract_image_features("resnet18", combined_split, hardware)
        .cpu()
        .split([len(dataset.train), len(dataset.test)])
    )

    print(f"{hardware}; {len(dataset.test.captions)} captions, {len(dataset.test)} images; cached work takes no time")
    print("encoder | R@1 | R@10 | class | color | build s | embed s")
    torch.manual_seed(0)
    chance_metrics = compute_retrieval_metrics(torch.rand(len(dataset.test.captions), len(dataset.test)), dataset.test)
    print("chance", *(f"{fraction:.1%}" for fraction in chance_metrics), sep=" | ")
    for name in args.encoders:
        start_time = time.perf_counter()
        encoder = build_encoder(TextConfig(encoder=name), dataset, hardware)
        build_end_time = time.perf_counter()
        embeddings = [torch.tensor(embed_split(encoder, split, hardware)[:]) for split in (dataset.train, dataset.test)]
        seconds = f"{build_end_time - start_time:.0f}", f"{time.perf_counter() - build_end_time:.0f}"
        fractions = (
            *compute_retrieval_metrics(compute_probe_scores(dataset, images, embeddings), dataset.test),
            compute_color_accuracy(dataset, embeddings),
        )
        print(name, *(f"{fraction:.1%}" for fraction in fractions), *seconds, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
