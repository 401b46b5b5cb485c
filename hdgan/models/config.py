"""The `model` settings. The defaults are `model=small`."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from hdgan.runtime.settings import Settings

BASE_RESOLUTION = 4
RESOLUTIONS = (8, 16, 32, 64, 128, 256, 512, 1024)
MIN_GROWN_CHANNELS = 16

Width = Annotated[int, Field(ge=1, le=4096)]


class ModelConfig(Settings):
    """The architecture of the networks."""

    generator: str = "hdgan"
    """The registered generator."""
    discriminator: str = "hdgan"
    """The registered discriminator, of which each scale has one."""
    scales: tuple[int, ...] = (16, 32, 64)
    """The sizes that have a side output and a discriminator."""
    drop_scales: tuple[int, ...] = ()
    """Indices to remove from `scales`, for ablations that apply to any preset. 0 is the smallest scale."""
    width: Width = 256
    """The generator's channels at 4 x 4."""
    halve_at: tuple[int, ...] = RESOLUTIONS
    """The sizes at which that width halves."""
    grown_at: tuple[int, ...] = ()
    """The sizes that `--grow` added."""
    residual_at: tuple[int, ...] = ()
    """Those of `grown_at` whose output is a residual on the upsampled output below."""
    residual_above: int | None = None
    """Side outputs above this size add to the upsampled one below, before the tanh."""
    always_stretch: bool = False
    """Use a stretching layer even where the width does not change, as the paper's text does."""
    res_blocks: Annotated[int, Field(ge=0, le=16)] = 1
    """K, the residual blocks per resolution."""
    outer_res_blocks: bool = True
    """If false, there are none at 4 x 4, which has the most weights, or at the top scale, which has the most pixels."""
    padding: Literal["zeros", "reflect"] = "zeros"
    """The padding of the generator's convolutions: `zeros` or `reflect`."""
    code_dim: Width = 128
    """The size of the conditioning code."""
    noise_dim: Width = 100
    """The size of the noise vector z."""
    discriminator_width: Width = 128
    """A discriminator's channels at 8 x 8 and 4 x 4. They halve with each size above."""
    local_maps: dict[int, int] = Field(default_factory=dict)
    """R, the size of the local loss's logit map, by scale: 1, 5, 13, ... An unlisted scale has 1."""
    shared_discriminator: bool = False
    """Tie the discriminators' layers from 8 x 8 on, and their heads."""
    critic_width: Annotated[int, Field(ge=2, le=4096)] = 128
    """The hidden channels of each feature critic."""
    augment_conditioning: bool = True
    """If false, the code is the Gaussian's mean, with no KL term."""
    modulation: bool = False
    """Self-modulation: the code and the noise set a scale and a shift before each of the generator's ReLUs."""
    standardise_text: bool = False
    """Normalize the text embeddings by the training set's mean and standard deviation."""

    @property
    def top_scale(self) -> int:
        return self.scales[-1]

    def get_channels(self, size: int) -> int:
        return self.width >> sum(halving_size <= size for halving_size in set(self.halve_at))

    def get_res_block_count(self, size: int) -> int:
        outer_sizes = BASE_RESOLUTION, max(set(self.scales) - set(self.grown_at))
        return self.res_blocks if self.outer_res_blocks or size not in outer_sizes else 0

    @property
    def skip_scales(self) -> tuple[int, ...]:
        """The side outputs that `residual_above` selects. A grown stage follows `residual_at` instead."""
        threshold = self.residual_above or self.top_scale
        return tuple(scale for scale in self.scales[1:] if scale > threshold and scale not in self.grown_at)

    def with_added_stage(self, residual: bool = False) -> Self:
        """Return this config with a second stage on top. Its width halves, down to `MIN_GROWN_CHANNELS`."""
        top, size = self.top_scale, 2 * self.top_scale
        should_halve = self.get_channels(top) >= 2 * MIN_GROWN_CHANNELS
        changes = {
            "scales": (*self.scales, size),
            "grown_at": (*self.grown_at, size),
            "residual_at": (*self.residual_at, *([size] if residual else [])),
            "halve_at": (
                *(halving_size for halving_size in self.halve_at if halving_size <= top),
                *([size] if should_halve else []),
            ),
            "local_maps": self.local_maps | ({size: self.local_maps[top]} if top in self.local_maps else {}),
        }
        return self.parse(self.model_dump() | changes, f"A {top} px model cannot grow")

    @model_validator(mode="wrap")
    @classmethod
    def _apply_drop_scales(cls, values: Any, validate: Callable[[Any], Self]) -> Self:
        """Applied once, so that a stored config lists the scales that it has."""
        config = validate(values)
        if not config.drop_scales:
            return config
        if not set(config.drop_scales) <= set(range(len(config.scales) - 1)):
            raise ValueError(f"drop_scales must be indices below the top of {list(config.scales)}, counted from 0")
        scales = tuple(scale for index, scale in enumerate(config.scales) if index not in config.drop_scales)
        return config.model_copy(update={"scales": scales, "drop_scales": ()})

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if not self.scales or list(self.scales) != sorted(set(self.scales) & set(RESOLUTIONS)):
            raise ValueError(f"scales must be increasing values from {list(RESOLUTIONS)}, not {list(self.scales)}")
        if not set(self.halve_at) <= set(RESOLUTIONS):
            raise ValueError(f"halve_at must be values from {list(RESOLUTIONS)}, not {list(self.halve_at)}")
        if any(not {size // 2, size} <= set(self.scales) for size in self.grown_at):
            raise ValueError(f"grown_at needs each of its sizes, and half of each, in scales {list(self.scales)}")
        if not set(self.residual_at) <= set(self.grown_at):
            raise ValueError(f"residual_at must be values from grown_at, {list(self.grown_at)}")
        if self.get_channels(self.top_scale) < 1:
            raise ValueError(f"width {self.width} halves to 0 by {self.top_scale} px; raise it")
        for scale, map_size in self.local_maps.items():
            valid_sizes = [1, *(size - 3 for size in RESOLUTIONS if size <= max(8, scale // 2))]
            if map_size not in valid_sizes:
                raise ValueError(f"local_maps: R at {scale} px must be one of {valid_sizes}, not {map_size}")
        return self
