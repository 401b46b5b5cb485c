"""The `text` settings."""

from typing import Literal

from pydantic import Field

from hdgan.runtime.settings import Settings


class TextConfig(Settings):
    encoder: str = "minilm"
    """The text encoder: `minilm`, `word`, `char_cnn_rnn`, `precomputed`, or a name that a plugin registers."""
    name: str = Field(default="sentence-transformers/all-MiniLM-L6-v2", min_length=1)
    """For `minilm`: the Hub name or directory of a sentence-transformers or Hugging Face text model."""
    steps: int = Field(default=2000, ge=1)
    """For `word` and `char_cnn_rnn`: the number of training steps of the encoder."""
    features: Literal["resnet18", "pixels"] = "resnet18"
    """For `word` and `char_cnn_rnn`: the image features that the encoder learns to match. `pixels` needs no
    download."""
    max_unreadable_fraction: float = Field(default=0.01, ge=0, le=1)
    """The largest fraction of training captions that may have more unknown tokens than the encoder tolerates."""
    truncate: bool = False
    """Truncate training captions to the encoder's window, as format 1 runs did, instead of encoding them whole."""
