"""The check that a model is not scored against its own training images."""

import numpy as np

from hdgan.data.dataset import DatasetSplit, PreparedDataset
from hdgan.runtime.errors import UserError
from hdgan.runtime.progress import logger

# Published splits have a few images in both splits. More than this in a user's own split is a leak.
MAX_PREDEFINED_DUPLICATE_FRACTION = 0.05


def check_reference_overlap(training_hashes: np.ndarray, references: DatasetSplit, dataset: PreparedDataset) -> None:
    """Raise UserError if `references`, a split of `dataset`, contains images whose hash is in `training_hashes`.

    Duplicates within a predefined split are only logged. `training_hashes` is empty for a model that records none.
    """
    is_trained = np.isin(references.image_hashes, training_hashes)
    if not (overlap_count := int(is_trained.sum())):
        return
    summary = f"{overlap_count:,} of the {len(references):,} reference images are identical to training images"
    are_dataset_duplicates = np.isin(references.image_hashes[is_trained], dataset.train.image_hashes).all()
    is_tolerated = dataset.is_published or overlap_count <= MAX_PREDEFINED_DUPLICATE_FRACTION * len(references)
    if references.is_predefined and are_dataset_duplicates and is_tolerated:
        logger.warning("%s. The dataset defines this split, so it is used unchanged.", summary)
        return
    raise UserError(
        f"{summary} of this model, so the scores would be biased. Use the directory names and the data settings that "
        "it was trained with, or a dataset without those images."
    )
