"""From a composed config to the one that a run stores: its budget, source model, paths and plugin settings."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from hdgan.evaluation.registry import METRICS
from hdgan.inference.serialization import ModelDirectory, resolve_model_path
from hdgan.models.config import ModelConfig
from hdgan.models.registry import DISCRIMINATORS, GENERATORS
from hdgan.runtime.errors import UserError
from hdgan.runtime.progress import logger
from hdgan.runtime.registry import Registry
from hdgan.text.config import TextConfig
from hdgan.text.registry import TEXT_ENCODERS
from hdgan.text.sentence_transformer import get_hub_name
from hdgan.training.callbacks import CALLBACKS
from hdgan.training.config import RunConfig
from hdgan.training.loss import LOSSES
from hdgan.training.migration import list_retained_values
from hdgan.training.run import RunDirectory

DEFAULT_MINUTES = 10
OVERRIDABLE_MODEL_KEYS = ("discriminator", "discriminator_width", "local_maps", "shared_discriminator", "critic_width")
# Recipes set these, so their values contradict the source model only when an override names them.
RECIPE_MODEL_KEYS = ("modulation", "standardise_text", "outer_res_blocks", "residual_above")


def resolve_config(config: RunConfig, run: RunDirectory, overrides: Sequence[str] = ()) -> RunConfig:
    """Return `config`, which was composed from `overrides`, as `run` stores it."""
    explicit_keys, stored = _get_explicit_keys(overrides), run.read_config() if run.has_config() else None
    values = config.to_dict() | _get_pretrained_sections(config, stored, explicit_keys)
    for section, key, value in list_retained_values(stored.to_dict()) if stored else ():
        if f"{section}.{key}" not in explicit_keys:
            values[section][key] = value
    if not any(config.budget) and stored:
        values["train"] |= stored.train.model_dump(include={"max_steps", "max_epochs", "max_minutes"})
    elif not any(config.budget):
        logger.info("No budget was specified: training for %d minutes (train.max_minutes).", DEFAULT_MINUTES)
        values["train"]["max_minutes"] = DEFAULT_MINUTES
    if config.data.path is not None:
        values["data"]["path"] = str(Path(config.data.path).expanduser().resolve())
    config = RunConfig.parse(values, "Bad config")
    return config.model_copy(update={"plugins": _resolve_plugin_settings(config)})


def _resolve_plugin_settings(config: RunConfig) -> dict[str, dict[str, Any]]:
    """Check that every named component is registered, and return the validated settings with their defaults."""
    selections: list[tuple[str, Registry[Any], Collection[str]]] = [
        ("model.generator", GENERATORS, [config.model.generator]),
        ("model.discriminator", DISCRIMINATORS, [config.model.discriminator]),
        ("text.encoder", TEXT_ENCODERS, [config.text.encoder]),
        ("recipe.extra_losses", LOSSES, config.recipe.extra_losses),
        ("train.callbacks", CALLBACKS, config.train.callbacks),
        ("log.backends", CALLBACKS, config.log.backends),
        ("evaluate.metrics", METRICS, config.evaluate.metrics),
    ]
    resolved = {}
    for key, registry, names in selections:
        for name in [*names, *(name for name in config.plugins if name in registry)]:
            registry.require(name, key)
            if settings := registry.parse_settings(name, config.plugins):
                resolved[name] = settings.model_dump(mode="json")
    if unknown_names := [name for name in config.plugins if name not in resolved]:
        raise UserError(
            f"plugins.{unknown_names[0]}: no registered component of that name declares settings. Check the name, or "
            "load the plugin that registers it with --plugin."
        )
    return resolved


def _get_explicit_keys(overrides: Sequence[str]) -> set[str]:
    """Return the keys that Hydra `overrides` set. A preset stands for the key that identifies it."""
    keys = {override.partition("=")[0].lstrip("+") for override in overrides}
    return {{"model": "model.scales", "text": "text.encoder"}.get(key, key) for key in keys}


def _get_pretrained_sections(
    config: RunConfig, stored: RunConfig | None, explicit_keys: Collection[str]
) -> dict[str, Any]:
    """Return the config sections that follow from `init.model`. `stored` is the config of a run that continues.

    A setting that differs from the source's is an error if it is in `explicit_keys` or is not the default.
    """
    source = config.init.model
    if not source:
        return {}
    if stored:  # The source may have been deleted since.
        architecture, text = stored.model, stored.text.model_dump(include={"encoder", "name"})
        plugins = {
            name: stored.plugins[name] for name in stored.plugins.keys() & {architecture.generator, text["encoder"]}
        }
    else:
        metadata = ModelDirectory(resolve_model_path(source)).metadata
        architecture = (
            metadata.model.with_added_stage(config.recipe.grow_residual) if config.init.grow else metadata.model
        )
        text = {"encoder": str(metadata.text.get("encoder")), "name": get_hub_name(metadata.text)}
        text_settings = metadata.text.get("settings")
        plugins = metadata.plugins | ({text["encoder"]: text_settings} if text_settings else {})

    def make_conflict_error(key: str, inherited: object, requested: object) -> UserError:
        action = "Growing" if config.init.grow else "Starting from"
        return UserError(f"{action} {source} gives {key}={inherited}, not {requested}. Omit that setting.")

    model, defaults = architecture.model_dump(mode="json"), ModelConfig().model_dump(mode="json")
    for key, value in config.model.model_dump(mode="json").items():
        is_requested = f"model.{key}" in explicit_keys or (value != defaults[key] and key not in RECIPE_MODEL_KEYS)
        if value != model[key] and is_requested:
            if key not in OVERRIDABLE_MODEL_KEYS:
                raise make_conflict_error(f"model.{key}", model[key], value)
            model[key] = value
    for name, settings in plugins.items():
        for key, value in config.plugins.get(name, {}).items():
            if value != settings.get(key):
                raise make_conflict_error(f"plugins.{name}.{key}", settings.get(key), value)
    for key, label in (("encoder", "text"), ("name", "text.name")):
        value = getattr(config.text, key)
        if value != text[key] and (f"text.{key}" in explicit_keys or value != getattr(TextConfig(), key)):
            encoder = f"{label}={text[key]}" if text[key] else "the encoder in its directory"
            raise UserError(f"{source} encodes captions with {encoder}, not {value}. Omit `{label}`.")
    path = Path(source).expanduser()
    return {
        "model": model,
        "text": config.text.model_dump() | {key: value for key, value in text.items() if value},
        "init": config.init.model_dump() | {"model": str(path.resolve()) if path.exists() else source},
        "plugins": config.plugins | plugins,
    }
