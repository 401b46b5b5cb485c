"""Conversion of stored configs and checkpoints to the current formats."""

import re
from pathlib import Path
from typing import Any

from hdgan.data.config import FORMAT_1_DATA
from hdgan.models.migration import FORMAT_1_MODEL, FORMAT_2_LAYER_NAMES, FORMAT_2_MODEL, rename_state_keys
from hdgan.runtime.errors import UserError

CONFIG_FORMAT = CHECKPOINT_FORMAT = 3

# The values that format 1 implied for keys that it may lack. They never follow a change of default.
FORMAT_1_CONFIG: dict[str, dict[str, Any]] = {
    "model": FORMAT_1_MODEL,
    "init": {"model": None, "grow": False},
    "data": FORMAT_1_DATA,
    "text": {"max_unreadable_fraction": 1, "truncate": True},
    "train": {"cuda_graphs": False, "flip_directional": True},
    "recipe": {
        "min_lr_factor": 0.05,
        "fine_tune_warmup_steps": 200,
        "full_rate_width": None,
        "full_rate_head_width": None,
        "soap_rate": 0,
        "soap_beta": 0.95,
        "soap_covariance_interval": 4,
        "soap_basis_interval": 40,
        "soap_basis_lag": 20,  # Format 1 had no lag. It changes when a basis is used, and no stored state.
        "calibration_images": 512,
        "l1_weight": 1,
        "nested_every": 1,
        "backbone": "resnet18",
        "critic_min_scale": None,
        "extra_backbones": {},
        "progressive_fraction": 0,
        "scale_warmup_steps": 40,
        "mismatch_weight": 0.25,
        "text_match_weight": 1,
        "spectral_norm": True,
        "standardise_features": False,
        "normalizer_images": 128,
        "cutout": 0,
        "close_up_share": 0,
        "close_up_min_step": 1000,
        "close_up_warmup_steps": 150,
        "close_up_warmup_fraction": 0.04,
        "close_up_text_match_weight": 2,
        "close_up_max_upsampled_scale": 64,
        "agreement_weight": 0,
        "grain_weight": 0,
        "warm_start_steps": 0,
        "warm_start_weight": 30,
        "grow_residual": False,
    },
}
FORMAT_2_CONFIG: dict[str, dict[str, Any]] = {
    "model": FORMAT_2_MODEL,
    "recipe": {"discriminator_learning_rate": None, "extra_losses": {}},
    "train": {"callbacks": []},
    "log": {"backends": []},
    "plugins": {},
}
# These keep a format 1 run on its batches and its recipe, although their defaults or presets have changed.
# `train --resume` takes them from the run, since its command lacks them.
FORMAT_1_RETAINED_KEYS = (
    ("data", "reader_version"),
    ("text", "max_unreadable_fraction"),
    ("text", "truncate"),
    ("train", "flip_directional"),
    ("model", "residual_above"),
    ("recipe", "critic_min_scale"),
    ("recipe", "progressive_fraction"),
    ("recipe", "full_rate_head_width"),
    ("recipe", "code_init_gain"),
    ("recipe", "grain_weight"),
)
FORMAT_1_COMPONENTS = {
    "adversary": "discriminator",
    "adversary_adam": "discriminator_adam",
    "adversary_soap": "discriminator_soap",
    "average": "ema",
    "position": "train_state",
}
FORMAT_1_DISCRIMINATOR_NAMES = {
    "opening": "from_rgb",
    "local": "local_head",
    "joint": "joint_conv",
    "score": "pair_head",
    "standardise": "normalizer",
}
FORMAT_1_SOAP_STATE = {
    "outputs": "output_covariance",
    "inputs": "input_covariance",
    "left": "left_basis",
    "right": "right_basis",
    "moment": "exp_avg_sq",
}
MALFORMED_DATA_ERRORS = (LookupError, TypeError, AttributeError, ValueError)


def migrate_config(values: Any, path: Path) -> Any:
    """Return the contents of a run's config.yaml in the current format, without the `format` key."""
    if not isinstance(values, dict):
        return values  # Validation reports it.
    values = dict(values)
    version = values.pop("format", 1)
    if version not in range(1, CONFIG_FORMAT + 1):
        raise UserError(f"{path} is not a config of format 1 to {CONFIG_FORMAT}. If a newer hdgan wrote it, upgrade.")
    try:
        if version == 1:
            values = _migrate_format_1_config(values)
        if version <= 2:
            values = _add_missing_keys(values, FORMAT_2_CONFIG)
            values["recipe"]["name"] = "fast" if values["recipe"]["average"] else "paper"
        return values
    except MALFORMED_DATA_ERRORS as error:
        raise UserError(f"{path} is not a valid format {version} config ({error!r}). Restore it.") from None


def migrate_checkpoint(state: Any, path: Path) -> dict[str, Any]:
    """Return the loaded checkpoint `state` in the current format."""
    if not isinstance(state, dict) or state.get("format") not in range(1, CHECKPOINT_FORMAT + 1):
        raise UserError(
            f"{path} is not a checkpoint of format 1 to {CHECKPOINT_FORMAT}. If a newer hdgan wrote it, upgrade."
        )
    version = state["format"]
    try:
        if version == 1:
            state = _migrate_format_1_checkpoint(state)
        if version <= 2:
            for name in state.keys() & {"generator", "discriminator", "ema"}:
                state[name] = rename_state_keys(state[name], FORMAT_2_LAYER_NAMES)
    except MALFORMED_DATA_ERRORS as error:
        raise UserError(f"{path} is not a valid format {version} checkpoint ({error!r}). Restore it.") from None
    return state


def list_retained_values(stored_values: dict[str, Any]) -> list[tuple[str, str, Any]]:
    """Return the section, key and value of each of `FORMAT_1_RETAINED_KEYS`, if the run began in format 1."""
    began_in_format_1 = stored_values["data"]["reader_version"] == 1
    return [(section, key, stored_values[section][key]) for section, key in FORMAT_1_RETAINED_KEYS if began_in_format_1]


def _add_missing_keys(values: dict[str, Any], implied_values: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return values | {section: defaults | values.get(section, {}) for section, defaults in implied_values.items()}


def _migrate_format_1_config(values: dict[str, Any]) -> dict[str, Any]:
    values = _add_missing_keys(values, FORMAT_1_CONFIG)
    recipe = values["recipe"]
    recipe.pop("hurry_steps", None)
    recipe["code_init_gain"] = 4 if recipe["warm_start_steps"] else 1
    if values["model"]["scales"][-1] <= 64:
        recipe["grain_weight"] = 0
    return values


def _migrate_format_1_checkpoint(state: dict[str, Any]) -> dict[str, Any]:
    state = rename_state_keys(state, FORMAT_1_COMPONENTS)
    discriminator = {_migrate_key_prefix(key): value for key, value in state["discriminator"].items()}
    state["discriminator"] = rename_state_keys(discriminator, FORMAT_1_DISCRIMINATOR_NAMES)
    for name in state.keys() & {"generator_soap", "discriminator_soap"}:
        state[name]["state"] = {
            index: rename_state_keys(entry, FORMAT_1_SOAP_STATE) | {"age": entry["step"]}
            for index, entry in state[name]["state"].items()
        }
    return state


def _migrate_key_prefix(key: str) -> str:
    key = re.sub(r"^critics\.(\d+)", lambda match: f"critics.critic_{int(match[1]) + 1}", key)
    return re.sub(r"^standardise", "text_normalizer", key)
