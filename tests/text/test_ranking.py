from itertools import islice

import numpy as np
import pytest
import torch

from hdgan.text.ranking import iter_pair_batches, ranking_loss


def test_ranking_loss_is_bidirectional():
    scores = torch.tensor([[1.0, 0.9], [0.0, 0.5]])
    # The 0.9 comes within 0.1 of the margin for image 0, and is 0.6 past it for caption 1.
    assert ranking_loss(scores, 0.2).item() == pytest.approx((0.1 + 0.6) / 2)
    assert ranking_loss(torch.eye(3), 0.2) == 0
    assert ranking_loss(torch.ones(1, 1), 0.2) == 0


def test_pair_batches_have_distinct_classes_and_matching_captions(make_dataset):
    split = make_dataset(labels=np.arange(16) % 8).train
    batches = list(islice(iter_pair_batches(split, 4, seed=0), 100))
    for images, captions in batches:
        assert len(set(split.labels[images.numpy()])) == 4
        assert torch.equal(captions // 2, images)
    assert len(torch.cat([captions for _, captions in batches]).unique()) == 32


@pytest.mark.parametrize("labels", [None, np.arange(16) % 2])
@pytest.mark.parametrize("batch_size", [8, 64])
def test_pair_batches_have_distinct_images_with_few_classes(make_dataset, labels, batch_size):
    images, _ = next(iter_pair_batches(make_dataset(["{} {}"], labels).train, batch_size, seed=0))
    assert len(images.unique()) == len(images) == min(batch_size, 16)
