"""The `recipe` settings."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from hdgan.runtime.settings import Settings

Beta = Annotated[float, Field(ge=0, lt=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]


class RecipeConfig(Settings):
    """The objective, the optimizers and their schedules."""

    name: str = "paper"
    """The preset's name, for the log. It has no effect on training."""

    learning_rate: PositiveFloat = 2e-4
    """Adam's learning rate."""
    discriminator_learning_rate: PositiveFloat | None = None
    """Adam's learning rate for the discriminators and critics, if it differs. SOAP's is scaled in proportion."""
    betas: tuple[Beta, Beta] = (0.5, 0.999)
    """Adam's betas."""
    halve_every_epochs: PositiveInt | None = 100
    """Step decay: the interval at which the learning rates halve."""
    decay_share: Fraction = 0
    """Linear decay: the final fraction of the budget over which the learning rates fall."""
    min_lr_factor: Fraction = 0.05
    """The factor that the linear decay reaches."""
    fine_tune_warmup_steps: PositiveInt = 200
    """With `--from`: the warmup of the generator's learning rate."""
    full_rate_width: PositiveInt | None = None
    """Above this `model.width`, the convolutions' learning rates and the output layers' initial weights are multiplied
    by the squared ratio of the two. At the full rate, a wider generator saturates its tanh."""
    full_rate_head_width: PositiveInt | None = None
    """A compression layer with more input channels than this has a proportionally lower learning rate."""

    soap_rate: NonNegativeFloat = 0
    """SOAP's learning rate, for the convolution weights of the generator and the critics. 0 leaves them to Adam."""
    soap_beta: Beta = 0.95
    """The decay of SOAP's covariances and second moments."""
    soap_covariance_interval: PositiveInt = 4
    """Steps between updates of the covariances."""
    soap_basis_interval: PositiveInt = 40
    """Steps between eigendecompositions."""
    soap_basis_lag: NonNegativeInt = 20
    """Steps from the start of an eigendecomposition to its use, so that a GPU need not wait for it."""

    average: Beta = 0
    """The EMA decay of the generator's weights. 0 saves the last weights instead."""
    calibration_images: PositiveInt = 512
    """The samples from which the EMA's BatchNorm statistics are computed, at 64 px; proportionally fewer above."""

    kl_weight: NonNegativeFloat = 4
    """The weight of conditioning augmentation's KL term."""
    local_weight: NonNegativeFloat = 1
    """The weight of the local image loss."""
    l1_weight: NonNegativeFloat = 1
    """With `--grow`: the weight of the L1 distance between the new output and the upsampled one below."""
    captions_per_text: PositiveInt = 4
    """The text embedding is the mean over this many of an image's captions."""
    nested_every: PositiveInt = 1
    """With critics, the paper's discriminators run on one step in this many."""
    narrow_discriminators: bool = False
    """Halve `model.discriminator_width`."""

    feature_critics: bool = False
    """Add critics: small discriminators on the features of a frozen backbone."""
    backbone: str = "resnet18"
    """`convnext`, `convnext_tiny`, `resnet18`, `vit`, any pretrained timm model, or a registered backbone."""
    critic_min_scale: PositiveInt | None = None
    """The smallest side output that has critics. The top one always has them."""
    extra_backbones: dict[int, str] = Field(default_factory=dict)
    """A second backbone, by scale: `+recipe.extra_backbones.256=vit`."""
    progressive_fraction: Fraction = 0
    """The side outputs that have critics are activated in turn over this fraction of the budget."""
    scale_warmup_steps: PositiveInt = 40
    """The warmup of a newly activated scale's weight in the generator's loss."""
    mismatch_weight: Fraction = 0.25
    """The weight of mismatched captions in the hinge loss. Generated images have the remainder."""
    text_match_weight: NonNegativeFloat = 1
    """Multiplies the critics' text embedding in the generator's loss."""
    spectral_norm: bool = True
    """Apply spectral normalization to the critics."""
    standardise_features: bool = False
    """Normalize each channel of the backbone's features by the statistics of real images."""
    normalizer_images: PositiveInt = 128
    """The images from which those statistics are computed, at 64 px; proportionally fewer above."""
    shift: Fraction = 0
    """The largest random translation of the backbone's input, relative to its size."""
    cutout: Fraction = 0
    """The size of a random square that is zeroed in the backbone's input, relative to its size."""

    close_up_share: Fraction = 0
    """Where only the top output has critics: the final fraction of the budget in which high-resolution critics are
    added, whose backbone input is twice as large."""
    close_up_min_step: NonNegativeInt = 1000
    """The earliest step at which the high-resolution critics are added."""
    close_up_warmup_steps: PositiveInt = 150
    """The warmup of the generator's learning rate when they are added, in steps."""
    close_up_warmup_fraction: Annotated[float, Field(gt=0, le=1)] = 0.04
    """The same as a fraction of the budget. The longer of the two applies."""
    close_up_text_match_weight: NonNegativeFloat = 2
    """`text_match_weight` for the high-resolution critics."""
    close_up_max_upsampled_scale: PositiveInt = 64
    """An output up to this size is upsampled for the high-resolution critics. A larger one is downsampled for the
    other critics instead."""

    agreement_weight: NonNegativeFloat = 0
    """The weight of the scale consistency loss, which ties side outputs without critics to the next that has them."""
    grain_weight: NonNegativeFloat = 0
    """The weight of the high-frequency loss, which penalizes more high-frequency energy than real images have."""
    warm_start_steps: NonNegativeInt = 0
    """The steps over which the color loss, on 4 x 4 thumbnails, decays linearly to zero."""
    warm_start_weight: NonNegativeFloat = 30
    """The initial weight of the color loss."""
    extra_losses: dict[str, float] = Field(default_factory=dict)
    """The weights of registered losses in the generator's objective: `+recipe.extra_losses.NAME=0.1`."""
    code_init_gain: PositiveFloat = 1
    """Multiplies the initial weights of conditioning augmentation's mean."""
    grow_residual: bool = False
    """With `--grow`: the new stage adds a residual to the bicubically upsampled output below."""

    @property
    def discriminator_lr_ratio(self) -> float:
        return (self.discriminator_learning_rate or self.learning_rate) / self.learning_rate

    @property
    def learning_rates(self) -> dict[str, float]:
        """The effective rates by config key. A run that continues may lower them."""
        return {
            "recipe.learning_rate": self.learning_rate,
            "recipe.discriminator_learning_rate": self.discriminator_learning_rate or self.learning_rate,
            "recipe.soap_rate": self.soap_rate,
        }

    @model_validator(mode="after")
    def _check_soap_lag(self) -> Self:
        if self.soap_basis_lag >= self.soap_basis_interval:
            raise ValueError(f"soap_basis_lag must be less than soap_basis_interval={self.soap_basis_interval}")
        return self
