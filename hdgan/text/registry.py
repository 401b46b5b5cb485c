"""Building and loading text encoders by their registered names."""

from pathlib import Path
from typing import Any

from hdgan.data.dataset import PreparedDataset
from hdgan.runtime.cache import hash_source_code
from hdgan.runtime.errors import UserError
from hdgan.runtime.hardware import Hardware
from hdgan.runtime.registry import Decorator, PluginSettings, Registry
from hdgan.runtime.settings import Settings
from hdgan.text.char_cnn_rnn import CharCnnRnnEncoder
from hdgan.text.config import TextConfig
from hdgan.text.encoder import MAX_DIM, TextEncoder
from hdgan.text.precomputed import PrecomputedEncoder
from hdgan.text.sentence_transformer import SentenceEncoder
from hdgan.text.word import WordEncoder

TEXT_ENCODERS = Registry[type[TextEncoder]]("text encoder")


def register_text_encoder(name: str, settings: type[Settings] | None = None) -> Decorator:
    """Return a decorator that registers a subclass of `TextEncoder` for `text.encoder=NAME`.

    With `settings`, `plugins.NAME` is validated against that type, stored with the model and set as `self.settings`.
    """
    register = TEXT_ENCODERS.register(name, settings)

    def decorate(encoder_type: Any) -> Any:
        if not (isinstance(encoder_type, type) and issubclass(encoder_type, TextEncoder)):
            raise UserError(f"The text encoder {name!r} must be a subclass of hdgan.TextEncoder.")
        overridden = {key for key, value in vars(TextEncoder).items() if getattr(encoder_type, key, None) is not value}
        if "fit" in overridden and not ({"save_state", "load_state"} <= overridden or "save" in overridden):
            raise UserError(
                f"The text encoder {name!r} implements fit, so it also needs save_state and load_state. Without them, "
                "a saved model would lose what it learned."
            )
        register(encoder_type)
        encoder_type.name, encoder_type.source_hash = name, hash_source_code(encoder_type)
        return encoder_type

    return decorate


register_text_encoder("minilm")(SentenceEncoder)
register_text_encoder("word")(WordEncoder)
register_text_encoder("char_cnn_rnn")(CharCnnRnnEncoder)
register_text_encoder("precomputed")(PrecomputedEncoder)


def build_encoder(
    config: TextConfig, dataset: PreparedDataset, hardware: Hardware, plugin_settings: PluginSettings | None = None
) -> TextEncoder:
    """Return the encoder `config.encoder` for a new run. It may be downloaded, or trained on the training split."""
    encoder_type = TEXT_ENCODERS.require(config.encoder, "text.encoder")
    settings = TEXT_ENCODERS.parse_settings(config.encoder, plugin_settings or {})
    return _validate_dim(encoder_type.build(config, dataset, hardware, settings))


def load_encoder(entry: dict[str, Any], directory: Path, hardware: Hardware) -> TextEncoder:
    """Return the encoder whose `save(directory)` returned `entry`. Neither `entry` nor `directory` is trusted."""
    name: Any = entry.get("encoder") if isinstance(entry, dict) else None
    encoder_type = TEXT_ENCODERS.require(name, directory)
    settings = TEXT_ENCODERS.parse_settings(name, {name: entry.get("settings", {})})
    return _validate_dim(encoder_type.load(entry, directory, hardware, settings))


def _validate_dim(encoder: TextEncoder) -> TextEncoder:
    if not isinstance(dim := getattr(encoder, "dim", None), int) or not 1 <= dim <= MAX_DIM:
        raise UserError(f"The text encoder {encoder.name!r} must set dim to an int from 1 to {MAX_DIM}; got {dim!r}.")
    return encoder
