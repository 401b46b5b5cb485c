"""Composing configs with Hydra's Compose API, and its override grammar."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from hdgan.runtime.errors import UserError

_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
# A wheel has the configs inside the package; a checkout has them beside it.
CONFIG_DIRECTORY = (
    _PACKAGE_DIRECTORY / "configs"
    if (_PACKAGE_DIRECTORY / "configs").is_dir()
    else _PACKAGE_DIRECTORY.parent / "configs"
)

# These accept any key, so Hydra's advice to add a + applies.
OPEN_MAPPINGS = ("model.local_maps.", "recipe.extra_backbones.", "recipe.extra_losses.", "plugins.")
# The config key for each name that other frameworks use.
KEY_SYNONYMS = {
    synonym: key
    for key, synonyms in {
        "recipe.learning_rate": ("lr", "g_lr", "lr_g", "generator_lr"),
        "recipe.discriminator_learning_rate": ("d_lr", "lr_d", "discriminator_lr"),
        "recipe.average": ("ema", "ema_decay", "ema_beta"),
        "train.accumulate": ("gradient_accumulation", "gradient_accumulation_steps", "accumulate_grad_batches"),
        "train.recompute": ("gradient_checkpointing", "activation_checkpointing"),
        "train.max_steps": ("steps", "iterations", "max_iters", "num_steps"),
        "train.max_epochs": ("epochs", "num_epochs"),
        "train.max_minutes": ("minutes", "max_time"),
        "train.batch_size": ("batch", "bs"),
        "train.precision": ("amp", "mixed_precision", "dtype"),
        "model.scales": ("resolution", "image_size"),
    }.items()
    for synonym in synonyms
}


def list_presets() -> dict[str, list[str]]:
    """Return the names of the options of each config group."""
    groups = sorted(path for path in CONFIG_DIRECTORY.iterdir() if path.is_dir() and path.name != "hydra")
    return {group.name: sorted(path.stem for path in group.glob("*.yaml")) for group in groups}


def register_defaults(defaults: Mapping[str, Any]) -> None:
    """Make `defaults` the node that `configs/config.yaml` starts from."""
    ConfigStore.instance().store("base", dict(defaults))


def compose_config(overrides: Sequence[str], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return `configs/config.yaml` with `overrides` applied. The caller may itself be a Hydra application."""
    register_defaults(defaults)
    caller_hydra, GlobalHydra.instance().hydra = GlobalHydra.instance().hydra, None
    try:
        with translate_hydra_errors(defaults), hydra.initialize_config_dir(str(CONFIG_DIRECTORY), version_base="1.3"):
            return to_plain_dict(hydra.compose("config", list(overrides)))
    finally:
        GlobalHydra.instance().hydra = caller_hydra


def to_plain_dict(config: DictConfig) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True, throw_on_missing=True))


def quote_override_value(text: str) -> str:
    """Return `text` as the value of an override, with no character parsed as grammar or as an interpolation."""
    literal = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    return QuotedString(literal, Quote.single).with_quotes()


def apply_overrides(overrides: Sequence[str], values: dict[str, Any]) -> None:
    """Set `key=value` overrides in `values`. Nothing is interpolated, so stored text stays text."""
    with translate_hydra_errors(values):
        for override in OverridesParser.create().parse_overrides(list(overrides)):
            key = override.key_or_group
            if isinstance(values.get(key), dict):
                raise UserError(f"{override.input_line}: a config group cannot change here, only single keys.")
            if key not in flatten_dict(values) and not (override.is_add() and key.startswith(OPEN_MAPPINGS)):
                raise make_unknown_key_error(key, values)
            if override.is_sweep_override() or override.is_delete():
                raise UserError(f"{override.input_line}: {key} needs exactly one value.")
            *parents, leaf = key.split(".")
            node = values
            for parent in parents:
                if not isinstance(node := node.setdefault(parent, {}), dict):
                    raise make_unknown_key_error(key, values)
            node[leaf] = override.value()


def flatten_dict(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"train": {"flip": True}} -> {"train.flip": True}"""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten_dict(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


@contextmanager
def translate_hydra_errors(known_values: Mapping[str, Any]) -> Iterator[None]:
    """Convert Hydra's and OmegaConf's errors to a `UserError`."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        message = str(error).partition("Config search path")[0]
        missing_key = re.match(r"Could not override '(.+?)'", message)
        if missing_key and not missing_key[1].startswith(OPEN_MAPPINGS):
            raise make_unknown_key_error(missing_key[1], known_values) from None
        hint = " Overrides look like train.batch_size=16." if "OverrideParse" in type(error).__name__ else ""
        raise UserError(f"Bad config: {' '.join(message.split())}{hint}") from None


def make_unknown_key_error(key: str, known_values: Mapping[str, Any]) -> UserError:
    suggestion = suggest_key(key, known_values)
    hint = f"Did you mean {suggestion}?" if suggestion else "`hdgan train --cfg job` lists the keys."
    return UserError(f"There is no config key {key}. {hint}")


def suggest_key(name: str, known_values: Mapping[str, Any]) -> str | None:
    """Return the key that `name` most likely means: by synonym, then by its last segment, then by spelling."""
    keys, leaf = [*list_presets(), *flatten_dict(known_values)], name.rpartition(".")[2].lower()
    if KEY_SYNONYMS.get(leaf) in keys:
        return KEY_SYNONYMS[leaf]
    same_leaf_keys = [key for key in keys if key.rpartition(".")[2] == leaf]
    matches = difflib.get_close_matches(name, same_leaf_keys or keys, n=1, cutoff=0 if same_leaf_keys else 0.6)
    return matches[0] if matches else None
