"""Generating images from captions with a trained model."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from hdgan.data.captions import MAX_CAPTION_CHARACTERS, NUL_ERROR, clean_caption
from hdgan.data.config import DataConfig
from hdgan.data.dataset import NO_HASHES
from hdgan.models.base import BaseGenerator
from hdgan.runtime.errors import UserError
from hdgan.runtime.hardware import Hardware
from hdgan.text.coverage import check_prompt_coverage, log_coverage, summarize_coverage
from hdgan.text.encoder import TextEncoder

MAX_GENERATED_IMAGES = 1_000_000
MAX_FP32_SCALE = 64  # A generator up to this top scale costs less than its text encoder, so 16 bits gain nothing.


@dataclass
class TextToImagePipeline:
    generator: BaseGenerator
    encoder: TextEncoder
    hardware: Hardware
    data: DataConfig  # How the training images were split and resized.
    trained_against: tuple[str, ...] = ()  # The pretrained image networks used in training.
    training_hashes: np.ndarray = field(default_factory=NO_HASHES.copy)  # Of the training images, if recorded.

    @property
    def scales(self) -> tuple[int, ...]:
        return self.generator.config.scales

    def generate(
        self, captions: str | Sequence[str], n: int = 1, seed: int = 0, truncation: float = 1
    ) -> list[Image.Image]:
        """Return `n` images at the top scale per caption, in input order. `truncation`, in [0, 1], scales the noise."""
        return [side_outputs[-1] for side_outputs in self.iter_images(self.encode(captions), n, seed, truncation)]

    def encode(self, captions: str | Sequence[str], strict: bool = True) -> Tensor:
        """Return N x text_dim embeddings. With `strict`, a caption that the encoder cannot read is an error."""
        cleaned_captions = validate_captions([captions] if isinstance(captions, str) else captions)
        unique_indices = {caption: index for index, caption in enumerate(dict.fromkeys(cleaned_captions))}
        coverage = summarize_coverage(self.encoder.measure_coverage, list(unique_indices))
        if strict:
            check_prompt_coverage(coverage)
        log_coverage(coverage)
        with self._inference_hardware.autocast():
            embeddings = self.encoder.encode(list(unique_indices), batch_invariant=self._needs_fixed_batch_shape)
        return embeddings[[unique_indices[caption] for caption in cleaned_captions]]

    def iter_images(
        self, embeddings: Tensor, n: int = 1, seed: int = 0, truncation: float = 1, start_index: int = 0
    ) -> Iterator[list[Image.Image]]:
        """Yield the side outputs, in ascending order of scale, of `n` samples per row of `embeddings` (N x text_dim).

        The samples before `start_index` are skipped. Memory use is independent of the number of samples.
        """
        validate_request(len(embeddings), n, seed, truncation)
        image_count, batch_size = len(embeddings) * n, self._batch_size
        # Batch boundaries are independent of `start_index`, so that it cannot change the rounding.
        for batch_start in range(start_index - start_index % batch_size, image_count, batch_size):
            caption_indices = torch.arange(batch_start, min(batch_start + batch_size, image_count)) // n
            batches = self.generate_from_seed(embeddings[caption_indices], seed, batch_start, truncation)
            for side_outputs in islice(zip(*batches, strict=True), max(0, start_index - batch_start), None):
                yield [to_image(pixels) for pixels in side_outputs]

    def generate_from_seed(self, embeddings: Tensor, seed: int, start: int = 0, truncation: float = 1) -> list[Tensor]:
        """As `generate_from_noise`, where row i of `embeddings` gets the noise of the sample index `start + i`."""
        noise = self.sample_noise(seed, range(start, start + len(embeddings)))
        return self.generate_from_noise(embeddings, truncation * noise)

    def sample_noise(self, seed: int, indices: range) -> Tensor:
        """Return N x noise_dim noise. Each sample index seeds its own RNG, so no row depends on the other `indices`."""
        rngs = (np.random.default_rng([seed, index]) for index in indices)
        return torch.from_numpy(np.stack([rng.standard_normal(self.generator.noise_dim, np.float32) for rng in rngs]))

    @torch.inference_mode()
    def generate_from_noise(self, embeddings: Tensor, noise: Tensor) -> list[Tensor]:
        """Map N x text_dim `embeddings` and N x noise_dim `noise` to N x 3 x S x S uint8 images at each scale S."""
        if embeddings.ndim != 2 or embeddings.shape[1] != self.generator.text_dim:
            raise UserError(f"This model takes N x {self.generator.text_dim} embeddings, not {list(embeddings.shape)}.")
        embedding_batches, noise_batches = embeddings.float().split(self._batch_size), noise.split(self._batch_size)
        outputs = map(self._generate_batch, embedding_batches, noise_batches, strict=True)
        return [torch.cat(image_batches) for image_batches in zip(*outputs, strict=True)]

    def _generate_batch(self, embeddings: Tensor, noise: Tensor) -> list[Tensor]:
        image_count, hardware = len(embeddings), self._inference_hardware
        if self._needs_fixed_batch_shape:
            padding = 0, 0, 0, self._batch_size - image_count
            embeddings, noise = F.pad(embeddings, padding), F.pad(noise, padding)
        with hardware.autocast():
            images, _ = self._fused_generator(hardware.move_tensor(embeddings), hardware.move_tensor(noise))
        # A plugin's output can be a view, or exceed [-1, 1]: `clamp` copies it, and prevents uint8 overflow.
        return [batch[:image_count].float().clamp(-1, 1).add_(1).mul_(127.5).round_().byte().cpu() for batch in images]

    @cached_property
    def _inference_hardware(self) -> Hardware:
        return replace(self.hardware, precision="fp32") if self.scales[-1] <= MAX_FP32_SCALE else self.hardware

    @property
    def _needs_fixed_batch_shape(self) -> bool:
        """Whether to pad every batch to `_batch_size`, because a kernel's summation order depends on its input's shape.

        In 16 bits, and in CUDA's TF32, a difference in the last bit of an activation changes pixels visibly.
        """
        return self._inference_hardware.precision != "fp32" or self.hardware.device.type == "cuda"

    @cached_property
    def _fused_generator(self) -> BaseGenerator:
        return self.hardware.move_module(copy.deepcopy(self.generator)).fuse_batch_norm()

    @property
    def _batch_size(self) -> int:
        """Bounds the element count of the top scale's feature map: on a CPU, to about the size of its cache."""
        top_scale = self.scales[-1]
        max_elements, max_batch_size = (2**24, 16) if self.hardware.device.type == "cpu" else (2**27, 64)
        elements_per_image = self.generator.config.get_channels(top_scale) * top_scale**2
        return min(max(1, max_elements // elements_per_image), max_batch_size)


def to_image(pixels: Tensor) -> Image.Image:
    """Convert 3 x H x W uint8 `pixels` to a PIL image."""
    return Image.fromarray(pixels.permute(1, 2, 0).numpy())


def validate_captions(captions: Sequence[str]) -> list[str]:
    """Return `captions`, normalized as in training, or raise UserError."""
    if not len(captions):
        raise UserError("The list of captions is empty. Pass at least one.")
    for caption_number, caption in enumerate(captions, 1):
        if "\0" in caption:
            raise UserError(f"Caption {caption_number} {NUL_ERROR}.")
        if len(caption) > MAX_CAPTION_CHARACTERS:
            raise UserError(
                f"Caption {caption_number} has {len(caption):,} characters; the limit is {MAX_CAPTION_CHARACTERS:,}."
            )
    cleaned_captions = [clean_caption(caption) for caption in captions]
    if "" in cleaned_captions:
        raise UserError(f"Caption {cleaned_captions.index('') + 1} is empty. Describe the image in a few words.")
    return cleaned_captions


def validate_request(caption_count: int, n: int, seed: int, truncation: float = 1) -> None:
    if n < 1:
        raise UserError(f"n={n} must be at least 1: it is the number of images per caption.")
    if caption_count * n > MAX_GENERATED_IMAGES:
        raise UserError(
            f"n={n} requests {caption_count * n:,} images; the limit is {MAX_GENERATED_IMAGES:,} per call. Lower n."
        )
    if seed < 0:
        raise UserError(f"seed={seed} must be 0 or more.")
    if not 0 <= truncation <= 1:
        raise UserError(f"truncation={truncation} must be from 0 (one image per caption) to 1 (full diversity).")
