from itertools import islice

import numpy as np
import pytest

from hdgan.data.dataset import DatasetSplit
from hdgan.data.sampler import BatchSampler

CAPTION_COUNTS = np.array([1, 2, 3, 6, 6, 6, 6, 2, 1, 4, 5])
IMAGE_INDICES = np.repeat(np.arange(len(CAPTION_COUNTS)), CAPTION_COUNTS)
LABELS = np.array([2, 0, 0, 1, 2, 0, 0, 0, 1, 0, 2])


def make_sampler(labels=LABELS, seed=0, flip=True, last_caption="", flip_directional=False):
    """Red is an image's index, green its row and blue its column. A caption's embedding is one-hot."""
    images = np.moveaxis(np.indices((len(CAPTION_COUNTS), 10, 10), dtype=np.uint8), 0, -1)
    offsets = np.concatenate([[0], CAPTION_COUNTS.cumsum()])
    split = DatasetSplit(
        "key",
        images,
        [""] * len(CAPTION_COUNTS),
        labels,
        offsets,
        [""] * (len(IMAGE_INDICES) - 1) + [last_caption],
        None,
    )
    return BatchSampler(split, np.eye(len(IMAGE_INDICES), dtype=np.float32), 4, 8, flip, 4, 3, seed, flip_directional)


def get_image_indices(batch):
    return batch.images[:, 0, 0, 0]


def test_sampler_shuffles_each_epoch_without_replacement():
    sampler = make_sampler()
    first, second = (
        np.concatenate([get_image_indices(sampler.get_batch(step)) for step in steps]) for steps in ((0, 1), (2, 3))
    )
    assert len(set(first)) == len(set(second)) == 8
    assert list(first) != list(second)


def test_batch_depends_only_on_seed_and_step():
    used_sampler = make_sampler()
    for step in range(9):
        used_sampler.get_batch(step)
    np.testing.assert_equal(used_sampler.get_batch(5), make_sampler().get_batch(5))
    assert not np.array_equal(make_sampler(seed=1).get_batch(5).noise, used_sampler.get_batch(5).noise)


def test_rank_shards_partition_the_batch():
    for rank in range(2):
        shard = slice(rank, None, 2)
        np.testing.assert_equal(
            tuple(make_sampler().get_batch(3, shard)), tuple(array[shard] for array in make_sampler().get_batch(3))
        )


@pytest.mark.parametrize("thread_count", [0, 1, 3])
def test_prefetching_changes_no_batch(thread_count):
    shard = slice(1, None, 2)
    batches = list(islice(make_sampler().iter_batches(5, shard, thread_count), 9))
    np.testing.assert_equal(batches, [make_sampler().get_batch(step, shard) for step in range(5, 14)])


def test_text_embedding_is_the_mean_of_distinct_captions():
    for batch in map(make_sampler().get_batch, range(20)):
        for index, embedding in zip(get_image_indices(batch), batch.text_embedding, strict=True):
            count = min(4, CAPTION_COUNTS[index])
            assert list(IMAGE_INDICES[embedding > 0]) == [index] * count
            np.testing.assert_allclose(embedding[embedding > 0], 1 / count)


@pytest.mark.parametrize("labels", [LABELS, None, np.zeros(len(CAPTION_COUNTS), int)])
def test_mismatched_embeddings_cover_exactly_the_other_classes(labels):
    groups = labels if labels is LABELS else np.arange(len(CAPTION_COUNTS))
    sampled_pairs = {
        (index, IMAGE_INDICES[embedding.argmax()])
        for batch in map(make_sampler(labels).get_batch, range(400))
        for index, embedding in zip(get_image_indices(batch), batch.mismatched_embedding, strict=True)
    }
    assert sampled_pairs == set(zip(*np.nonzero(groups[:, None] != groups), strict=True))


@pytest.mark.parametrize(("flip", "columns"), [(False, {0, 1, 2}), (True, {0, 1, 2, 7, 8, 9})])
def test_sampler_produces_every_crop_and_flip(flip, columns):
    corners = np.concatenate([batch.images[:, 0, 0] for batch in map(make_sampler(flip=flip).get_batch, range(40))])
    assert (set(corners[:, 1]), set(corners[:, 2])) == ({0, 1, 2}, columns)


def list_flipped_images(sampler):
    images = np.concatenate([sampler.get_batch(step).images for step in range(60)])
    return set(images[images[:, 0, 0, 2] > images[:, 0, 1, 2], 0, 0, 0].tolist())


@pytest.mark.parametrize("caption", ["on the Left.", "the rightmost one", "left-facing", "ein Hund links", "在左边"])
def test_sampler_does_not_flip_an_image_with_a_directional_caption(caption):
    assert list_flipped_images(make_sampler(last_caption=caption)) == set(range(len(CAPTION_COUNTS) - 1))
    assert list_flipped_images(make_sampler(last_caption=caption, flip_directional=True)) == set(
        range(len(CAPTION_COUNTS))
    )


def test_sampler_flips_an_image_whose_caption_only_contains_those_letters():
    assert list_flipped_images(make_sampler(last_caption="bright, upright leftovers")) == set(
        range(len(CAPTION_COUNTS))
    )
