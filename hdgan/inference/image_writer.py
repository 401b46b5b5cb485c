"""Writing generated images to a directory: one PNG file per image, and a manifest."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from hdgan.data.file_index import BULK_EXTENSIONS
from hdgan.data.images import IMAGE_EXTENSIONS
from hdgan.inference.grids import make_captioned_grid
from hdgan.inference.output_directory import OutputDirectory
from hdgan.inference.pipeline import MAX_GENERATED_IMAGES, TextToImagePipeline, validate_request
from hdgan.runtime.progress import logger, make_progress_bar

MANIFEST_FILENAME = "manifest.jsonl"
MAX_IMAGES_PER_ROW, MAX_IMAGES_PER_GRID = 8, 96
MAX_PENDING_WRITES, WRITER_THREAD_COUNT = 128, 4
IMAGE_NAME_DIGITS, GRID_NAME_DIGITS = len(str(MAX_GENERATED_IMAGES - 1)), 5
OUTPUT_PATTERNS = (
    f"{'[0-9]' * IMAGE_NAME_DIGITS}.png",
    f"side_outputs/*/{'[0-9]' * IMAGE_NAME_DIGITS}.png",
    f"grids/{'[0-9]' * GRID_NAME_DIGITS}.png",
    MANIFEST_FILENAME,
)


def make_image_directory(path: Path, request: object) -> OutputDirectory:
    """Return an output directory that must contain no earlier output, and no images at any depth, as a dataset does."""

    def is_protected(name: str) -> bool:
        is_output = name.partition("/")[0] in (MANIFEST_FILENAME, "grids", "side_outputs")
        return is_output or name.lower().endswith((*IMAGE_EXTENSIONS, *BULK_EXTENSIONS))

    return OutputDirectory(path, request, is_protected)


@dataclass
class ImageWriter:
    """Generates `n` images for each row of `embeddings` (N x text_dim) into `output_directory`."""

    model: TextToImagePipeline
    embeddings: Tensor
    captions: Sequence[str | None]  # Labels for the manifest and the grids. None for an embedding without text.
    output_directory: OutputDirectory
    n: int = 1
    seed: int = 0
    truncation: float = 1
    include_grids: bool = False
    include_side_outputs: bool = False
    manifest_fields: Sequence[dict[str, str]] = ()  # Additional fields, one dict per caption.

    @property
    def image_count(self) -> int:
        return len(self.embeddings) * self.n

    def write_files(self) -> None:
        """Write the images that an interrupted attempt has not written, and then the manifest."""
        validate_request(len(self.embeddings), self.n, self.seed, self.truncation)
        with self.output_directory.open(), ThreadPoolExecutor(WRITER_THREAD_COUNT) as executor:
            self.output_directory.declare_outputs(OUTPUT_PATTERNS, self._compute_content_hash())
            if start_index := self._count_completed_images():
                logger.info("Resuming after %d of %d images.", start_index, self.image_count)
            # Pillow releases the GIL while it compresses, so writing overlaps with generating.
            for _ in executor.map(self._write_png, self._iter_files(start_index), buffersize=MAX_PENDING_WRITES):
                pass
            self._write_manifest()

    def _compute_content_hash(self) -> str:
        """Hash the inputs that can change while the arguments do not, such as the weights of a run in progress."""
        generator = self.model.generator
        settings = generator.config.model_dump_json(), generator.plugin_settings, self.model.hardware.precision
        digest = hashlib.sha256(json.dumps(settings).encode())
        for tensor in (self.embeddings, *generator.state_dict().values()):
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def _count_completed_images(self) -> int:
        """Return the index to resume at. With grids, it is the first image of a grid."""
        for index in range(self.image_count):
            names = self._list_image_names(index) + [_format_grid_name(index)] * self._completes_grid(index)
            if not all(_is_valid_png(self.output_directory.path / name) for name in names):
                return index - index % MAX_IMAGES_PER_GRID if self.include_grids else index
        return self.image_count

    def _list_image_names(self, index: int) -> list[str]:
        """Return the relative paths of the image `index`, in ascending order of scale."""
        name = f"{index:0{IMAGE_NAME_DIGITS}}.png"
        lower_scales = self.model.scales[:-1] if self.include_side_outputs else ()
        return [*(f"side_outputs/{scale}/{name}" for scale in lower_scales), name]

    def _completes_grid(self, index: int) -> bool:
        return self.include_grids and ((index + 1) % MAX_IMAGES_PER_GRID == 0 or index + 1 == self.image_count)

    def _iter_files(self, start_index: int) -> Iterator[tuple[str, Image.Image]]:
        """Yield the relative path and the image of each PNG file, from the image `start_index` on."""
        samples = self.model.iter_images(self.embeddings, self.n, self.seed, self.truncation, start_index)
        progress = make_progress_bar(samples, "Generating", initial=start_index, total=self.image_count, unit=" images")
        grid_rows: list[tuple[str, list[Image.Image]]] = []
        for index, side_outputs in enumerate(progress, start_index):
            names = self._list_image_names(index)
            yield from zip(names, side_outputs[-len(names) :], strict=True)
            if self.include_grids:
                caption_index, sample_index = divmod(index, self.n)
                if not grid_rows or sample_index % MAX_IMAGES_PER_ROW == 0:
                    grid_rows.append((self.captions[caption_index] or f"embedding {caption_index}", []))
                grid_rows[-1][1].append(side_outputs[-1])
            if self._completes_grid(index):
                yield _format_grid_name(index), make_captioned_grid(grid_rows)
                grid_rows = []

    def _write_png(self, named_image: tuple[str, Image.Image]) -> None:
        name, image = named_image
        staged_path = self.output_directory.staging_directory / f"{name.replace('/', '_')}.partial"
        image.save(staged_path, "PNG", compress_level=1)
        self.output_directory.commit_file(staged_path, name)

    def _write_manifest(self) -> None:
        settings = {"seed": self.seed} | ({} if self.truncation == 1 else {"truncation": self.truncation})
        staged_path = self.output_directory.staging_directory / MANIFEST_FILENAME
        with staged_path.open("w", encoding="utf-8") as manifest:
            for index in range(self.image_count):
                entry = {"file_name": self._list_image_names(index)[-1], "caption": self.captions[index // self.n]}
                fields = self.manifest_fields[index // self.n] if self.manifest_fields else {}
                manifest.write(json.dumps({**entry, **settings, **fields}) + "\n")
        self.output_directory.commit_file(staged_path, MANIFEST_FILENAME)


def _format_grid_name(image_index: int) -> str:
    return f"grids/{image_index // MAX_IMAGES_PER_GRID:0{GRID_NAME_DIGITS}}.png"


def _is_valid_png(path: Path) -> bool:
    """Verify the checksums. Images are renamed without `fsync`, for speed, so a power failure can truncate one."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            image.verify()
    except OSError, SyntaxError:
        return False
    return True
