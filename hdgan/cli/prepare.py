"""Prepare a dataset before training, and summarize what was read."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hdgan.data.dataset import PreparedDataset

EXAMPLE_COUNT, SHEET_IMAGE_COUNT, SHEET_COLUMN_COUNT = 5, 24, 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="the dataset's directory")
    parser.add_argument("overrides", metavar="OVERRIDE", nargs="*", help="such as model=paper or data.test_share=0.2")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")


def run_command(args: argparse.Namespace) -> None:
    from hdgan.data.dataset import get_evenly_spaced_indices
    from hdgan.data.prepare import prepare_dataset
    from hdgan.training.config import RunConfig

    config = RunConfig.from_overrides(args.overrides)
    dataset = prepare_dataset(config.data.model_copy(update={"path": args.path}), config.model.top_scale)
    train = dataset.train
    summary = {
        "layout": dataset.layout,
        "caption_source": dataset.caption_source,
        "train_images": len(train),
        "val_images": len(dataset.val or ()),
        "test_images": len(dataset.test),
        "captions": sum(len(split.captions) for split in dataset.splits),
        "classes": len(dataset.classes),
        "size": train.images.shape[1],
        "duplicates": dataset.duplicate_count,
        "skipped": len(dataset.skipped_images),
        "skipped_images": dataset.skipped_images,
        "skipped_captions": dataset.skipped_caption_count,
        "skipped_rows": dataset.skipped_captions,
        "ignored_files": dataset.ignored_files,
        "examples": [
            train.captions[train.caption_offsets[index]]
            for index in get_evenly_spaced_indices(len(train), EXAMPLE_COUNT)
        ],
        "sheet": str(_get_contact_sheet(dataset)),
    }
    if args.json:
        print(json.dumps(summary, indent=2))
        return
    for key, value in summary.items():
        for index, item in enumerate(value if isinstance(value, list) else [value]):
            print(f"{'' if index else key.replace('_', ' '):18}{item:{',' if isinstance(item, int) else ''}}")


def _get_contact_sheet(dataset: PreparedDataset) -> Path:
    from PIL import Image

    from hdgan.data.dataset import get_evenly_spaced_indices
    from hdgan.runtime.cache import get_or_build
    from hdgan.runtime.visualization import render_captioned_grid

    def write_entry(directory: Path) -> None:
        train = dataset.train
        indices = get_evenly_spaced_indices(len(train), SHEET_IMAGE_COUNT)
        cells = [
            (train.captions[train.caption_offsets[index]], [Image.fromarray(train.images[index])]) for index in indices
        ]
        render_captioned_grid(cells, SHEET_COLUMN_COUNT).save(directory / "sheet.png")

    return get_or_build("sheets", dataset.key, write_entry) / "sheet.png"
