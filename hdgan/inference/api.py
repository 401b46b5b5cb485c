"""`hdgan.load`."""

from pathlib import Path

from hdgan.inference.pipeline import TextToImagePipeline
from hdgan.inference.serialization import load_model
from hdgan.runtime.hardware import Hardware


def load(source: str | Path, device: str = "auto", precision: str = "auto") -> TextToImagePipeline:
    """Load a run directory, a model directory, a Hugging Face Hub name, or a shipped model such as "flowers-small"."""
    return load_model(source, Hardware.resolve(device, precision))
