"""The `data` settings."""

from typing import Literal

from pydantic import Field

from hdgan.runtime.settings import Settings

# The values that format 1 runs and models implied for the keys that they lack.
FORMAT_1_DATA = {"captions": None, "caption_column": None, "image_column": None, "val_fraction": 0, "reader_version": 1}


class DataConfig(Settings):
    path: str | None = None
    """The dataset directory. `--data` sets it."""
    layout: str = "auto"
    """The reader: `auto` for detection, a dataset (`demo`, `flowers`, `birds`, `coco`, `folder`), or a layout name."""
    captions: str | tuple[str, ...] | None = None
    """The caption sources to read, as paths or globs relative to the dataset directory. The default is all."""
    caption_column: str | None = None
    """The caption column. It is required if a table has several plausible ones."""
    image_column: str | None = None
    """The image column. It is required if a table has several `*_file_name` columns."""
    test_share: float = Field(default=0.1, ge=0, lt=1)
    """The fraction of images in the test split, if the dataset defines no split."""
    val_fraction: float = Field(default=0.0, ge=0, lt=1)
    """The fraction of images in the validation split, if the dataset defines none. It does not change the test
    split."""
    split_seed: int = 0
    """The seed of the sampled splits. It is independent of `seed`, so that all runs use the same splits."""
    fit: Literal["crop", "squash"] = "crop"
    """How an image becomes square: `crop` takes the central square, and `squash` resizes the whole image, as the paper
    does."""
    margin: bool = True
    """Store images at 19/16 of the top scale, for random crops, instead of at the top scale."""
    reader_version: Literal[1, 2] = 2
    """The version of the reading rules. 1 reproduces the records and splits of format 1 runs and models."""
