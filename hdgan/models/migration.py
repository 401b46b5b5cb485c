"""The `model` settings and state dict keys of earlier formats."""

from typing import Any

# The values that format 1 implied for `model` keys that it may lack.
FORMAT_1_MODEL: dict[str, Any] = {
    "drop_scales": [],
    "grown_at": [],
    "residual_at": [],
    "residual_above": None,
    "outer_res_blocks": True,
    "shared_discriminator": False,
    "critic_width": 128,
    "augment_conditioning": True,
}
FORMAT_2_MODEL = {"generator": "hdgan", "discriminator": "hdgan"}
# The segments of state dict keys that format 3 renamed.
FORMAT_2_LAYER_NAMES = {
    "standardise": "text_normalizer",
    "centre": "mean",
    "spread": "scale",
    "seed": "stem",
    "first": "conv1",
    "second": "conv2",
}


def rename_state_keys[Value](state: dict[str, Value], new_names: dict[str, str]) -> dict[str, Value]:
    """Return `state` with each dot-separated segment of its keys mapped through `new_names`."""
    return {".".join(new_names.get(name, name) for name in key.split(".")): value for key, value in state.items()}
