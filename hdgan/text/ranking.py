"""Learning a joint space in which an image and its caption score higher than any other pairing."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hdgan.data.dataset import DatasetSplit, build_group_index
from hdgan.runtime.progress import make_progress_bar

OptimizerFactory = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
DEFAULT_OPTIMIZER_FACTORY: OptimizerFactory = partial(torch.optim.Adam, lr=1e-3)


class LookupTable(nn.Module):
    """Indices -> those rows of `table`. It is the first layer of a tower whose inputs are fixed."""

    table: Tensor

    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self.register_buffer("table", table, persistent=False)

    def forward(self, indices: Tensor) -> Tensor:
        return self.table[indices]


def ranking_loss(scores: Tensor, margin: float) -> Tensor:
    """The bidirectional hinge loss, averaged over mismatched pairs. The N x N `scores` match on the diagonal."""
    matched = scores.diagonal()
    hinges = F.relu(margin + scores - matched[:, None]) + F.relu(margin + scores - matched)
    is_mismatched = 1 - torch.eye(len(scores), device=scores.device)
    return (hinges * is_mismatched).sum() / is_mismatched.sum().clamp(min=1)


def iter_pair_batches(split: DatasetSplit, batch_size: int, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield batches of image indices, each with the index of one of its captions, without end.

    The images are of distinct classes if there are at least `batch_size` classes, and otherwise only distinct: with few
    classes, the ranking would depend on nothing in a caption but its class.
    """
    groups = split.groups if len(np.unique(split.groups)) >= batch_size else np.arange(len(split))
    group_index = build_group_index(groups)
    group_count, rng = len(group_index.sizes), np.random.default_rng(seed)
    while True:
        selected = rng.choice(group_count, min(batch_size, group_count), replace=False)
        image_indices = group_index.members[group_index.starts[selected] + rng.integers(group_index.sizes[selected])]
        caption_indices = rng.integers(split.caption_offsets[image_indices], split.caption_offsets[image_indices + 1])
        yield torch.from_numpy(image_indices), torch.from_numpy(caption_indices)


def train_ranking(
    image_tower: nn.Module,
    text_tower: nn.Module,
    split: DatasetSplit,
    *,
    steps: int,
    margin: float = 0.2,
    cosine: bool = True,
    build_optimizer: OptimizerFactory = DEFAULT_OPTIMIZER_FACTORY,
    batch_size: int = 64,
    seed: int = 0,
    description: str = "Learning to rank",
) -> None:
    """Train both towers in place, with a learning rate that decays linearly to zero, and leave them in eval mode.

    `image_tower` maps N image indices of `split` to N x D, and `text_tower` N caption indices; see `LookupTable`.
    A pair's score is its cosine with `cosine`, or else its dot product. `seed` determines only the batches.
    """
    towers = nn.ModuleList([image_tower, text_tower]).train()
    batches = iter_pair_batches(split, batch_size, seed)
    optimizer = build_optimizer(towers.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    with torch.enable_grad():
        for _ in make_progress_bar(range(steps), description, unit="step"):
            image_indices, caption_indices = next(batches)
            image_vectors, text_vectors = image_tower(image_indices).float(), text_tower(caption_indices).float()
            if cosine:
                image_vectors, text_vectors = F.normalize(image_vectors), F.normalize(text_vectors)
            optimizer.zero_grad()
            ranking_loss(image_vectors @ text_vectors.T, margin).backward()
            optimizer.step()
            scheduler.step()
    towers.eval()
