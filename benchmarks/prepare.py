"""Time `prepare` from a cold cache on copies of the JPEGs in a directory, and a plain Pillow loop."""

import argparse
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

from hdgan.data.config import DataConfig
from hdgan.data.dataset import get_stored_size
from hdgan.data.prepare import prepare_dataset

CAPTIONS_PER_IMAGE = 5


def write_dataset(source_paths: list[Path], count: int, directory: Path) -> list[Path]:
    """Write `count` hard links to copies of `source_paths`, so that a large dataset needs little disk space."""
    directory.mkdir()
    paths = [directory / f"{index:06}.jpg" for index in range(count)]
    for index, path in enumerate(paths):
        if index < len(source_paths):
            shutil.copyfile(source_paths[index], path)
        else:
            path.hardlink_to(paths[index % len(source_paths)])
    rows = (f"{path.name},caption {n} of the image in {path.name}" for path in paths for n in range(CAPTIONS_PER_IMAGE))
    with (directory / "metadata.csv").open("w") as table:
        table.writelines(f"{row}\n" for rows in (["file_name,text"], rows) for row in rows)
    return paths


def run_plain_loop(paths: list[Path], size: int) -> None:
    for path in paths:
        Image.open(path).convert("RGB").resize((size, size))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image_directory", type=Path)
    parser.add_argument("--images", type=int, default=2000)
    parser.add_argument("--scale", type=int, default=64, help="the model's top scale")
    parser.add_argument("--no-baseline", action="store_true")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch_directory:
        os.environ["HDGAN_CACHE"] = str(Path(scratch_directory, "cache"))
        paths = write_dataset(sorted(args.image_directory.rglob("*.jpg")), args.images, Path(scratch_directory, "data"))
        config = DataConfig(path=str(paths[0].parent))
        tasks = dict.fromkeys(("cold", "warm"), lambda: prepare_dataset(config, args.scale))
        if not args.no_baseline:
            tasks["plain loop"] = lambda: run_plain_loop(paths, get_stored_size(args.scale))
        for name, task in tasks.items():
            start_time = time.perf_counter()
            task()
            seconds = time.perf_counter() - start_time
            print(f"{name:12}{seconds:8.2f} s {len(paths) / seconds:10,.0f} images/s")
    if sys.platform == "linux":
        import resource

        print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:8.0f} MiB")


if __name__ == "__main__":
    main()
