"""Everything that defines a run. The defaults are here; `configs/` holds only differences from them.

docs/config.md is generated from the docstrings of these fields.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from hdgan.data.config import DataConfig
from hdgan.evaluation.config import MAX_SAMPLES, EvaluationConfig
from hdgan.models.config import ModelConfig
from hdgan.runtime.compose import compose_config
from hdgan.runtime.settings import Seed, Settings
from hdgan.text.config import TextConfig
from hdgan.training.recipe_config import RecipeConfig

# The prefixes of the keys that may change when a run continues: its budget, its hardware and what it records.
MUTABLE_ON_RESUME = (
    "train.max_",
    "train.device",
    "train.precision",
    "train.accumulate",
    "train.recompute",
    "train.compile",
    "train.cuda_graphs",
    "train.deterministic",
    "train.callbacks",
    "log.",
    "checkpoint.",
    "evaluate.",
    "data.path",
    "recipe.name",
)
# A backbone whose name contains one of these biases the metrics that use the network of that name.
METRIC_NETWORKS = ("dino", "inception_resnet", "inception", "resnet18")


class InitConfig(Settings):
    """Starting from a trained model, whose architecture and text encoder the run then inherits."""

    model: str | None = None
    """A run directory, a model directory, a Hub name or a shipped model's name. `--from` sets it."""
    grow: bool = False
    """Freeze that model, and train a second stage that doubles its size. `--grow` sets it."""


class TrainConfig(Settings):
    """The budget, the batches and the hardware."""

    batch_size: Annotated[int, Field(ge=2)] = 16
    """Images per update, over all processes and micro-batches."""
    max_steps: PositiveInt | None = None
    """The budget in updates. Training ends at the first exhausted budget; with none, after 10 minutes."""
    max_epochs: PositiveInt | None = None
    """The budget in epochs."""
    max_minutes: PositiveFloat | None = None
    """The budget in training time, which excludes data preparation and evaluation."""
    flip: bool = True
    """Flip images horizontally at random."""
    flip_directional: bool = False
    """Also flip the images that have a caption that mentions left or right."""
    device: str = "auto"
    """`auto`, `cpu`, `cuda`, `cuda:N` or `mps`."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` selects the fastest of `fp32`, `bf16` and `fp16` that the device supports natively."""
    accumulate: PositiveInt = 1
    """Gradient accumulation: the number of micro-batches per update."""
    recompute: bool = False
    """Gradient checkpointing in the generator."""
    compile: bool = False
    """Apply `torch.compile`, which needs a compiler."""
    cuda_graphs: bool | None = None
    """On CUDA with one process: replay each kind of step as a graph. `null` means unless custom code takes part."""
    deterministic: bool = False
    """On a GPU, use only deterministic kernels. A CPU always does."""
    callbacks: tuple[str, ...] = ()
    """Registered callbacks, which run after the built-in ones."""


class LogConfig(Settings):
    """What is logged, and where."""

    every_steps: PositiveInt = 50
    """The interval between the rows of metrics.jsonl."""
    samples_every_steps: PositiveInt = 500
    """The interval between sample grids."""
    backends: tuple[str, ...] = ()
    """Experiment trackers, in addition to TensorBoard: `mlflow`, `wandb`."""


class CheckpointConfig(Settings):
    """When checkpoints are saved. The end of a run and a stop signal always save one."""

    every_steps: PositiveInt | None = None
    """The interval in steps."""
    every_minutes: PositiveFloat | None = 2
    """The interval in training time."""
    keep: PositiveInt = 3
    """The number of recent checkpoints that are kept."""

    def is_due(self, step: int, seconds_since_last: float) -> bool:
        by_steps = self.every_steps is not None and step % self.every_steps == 0
        return by_steps or (self.every_minutes is not None and seconds_since_last >= 60 * self.every_minutes)


class PeriodicEvaluationConfig(EvaluationConfig):
    """Evaluation during training. The defaults use few samples; `hdgan evaluate` gives scores to report."""

    metrics: tuple[str, ...] = ("kid", "fid")
    """The metrics to compute. An empty list disables evaluation."""
    samples: int | None = Field(default=256, ge=1, le=MAX_SAMPLES)
    """The number of generated images."""
    references: int = Field(default=256, ge=1, le=MAX_SAMPLES)
    """The maximum number of real images, from the validation split or else from the training split."""
    score_real: bool = False
    """Also score real images, as a baseline."""
    every_steps: PositiveInt | None = 2500
    """The interval between evaluations. The last step is always evaluated."""
    best_by: str | None = None
    """The metric that selects `best/`; by default, the first."""

    def is_due(self, step: int, is_last: bool) -> bool:
        return bool(self.metrics) and (is_last or (self.every_steps is not None and step % self.every_steps == 0))

    @model_validator(mode="after")
    def _check_best_by(self) -> Self:
        if self.best_by and self.best_by not in self.metrics:
            raise ValueError(f"best_by must be one of evaluate.metrics, {list(self.metrics)}")
        return self


class RunConfig(Settings):
    seed: Seed = 0
    """Determines the initial weights, the batches and the noise."""
    data: DataConfig = DataConfig()
    text: TextConfig = TextConfig()
    model: ModelConfig = ModelConfig()
    recipe: RecipeConfig = RecipeConfig()
    init: InitConfig = InitConfig()
    train: TrainConfig = TrainConfig()
    log: LogConfig = LogConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    evaluate: PeriodicEvaluationConfig = PeriodicEvaluationConfig()
    plugins: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """The settings of registered components, by name: `+plugins.NAME.KEY=VALUE`."""

    @model_validator(mode="after")
    def _check_sections(self) -> Self:
        if any(scale < 16 for scale in self.critic_scales):
            raise ValueError("recipe.feature_critics needs a top scale, and a recipe.critic_min_scale, of 16 or more")
        if self.init.grow and not self.init.model:
            raise ValueError("growing, as model=paper512 does, needs the trained model below it: pass --from MODEL")
        return self

    @classmethod
    def from_overrides(cls, overrides: Sequence[str]) -> Self:
        """Compose `configs/config.yaml` with the Hydra `overrides`."""
        return cls.parse(compose_config(overrides, cls().to_dict()), "Bad config")

    @property
    def budget(self) -> tuple[float | None, ...]:
        return self.train.max_steps, self.train.max_epochs, self.train.max_minutes

    @property
    def conv_lr_scale(self) -> float:
        """The learning rate multiplier for the convolutions of the generator and of the paper's discriminators."""
        return min(1, (self.recipe.full_rate_width or self.model.width) / self.model.width) ** 2

    @property
    def trained_scales(self) -> tuple[int, ...]:
        """The side outputs that have a discriminator. Growing freezes all but the top one."""
        return self.model.scales[-1:] if self.init.grow else self.model.scales

    @property
    def critic_scales(self) -> tuple[int, ...]:
        """The side outputs that have feature critics."""
        min_scale = min(self.recipe.critic_min_scale or self.model.top_scale, self.model.top_scale)
        return tuple(scale for scale in self.trained_scales if scale >= min_scale and self.recipe.feature_critics)

    @property
    def has_high_res_critics(self) -> bool:
        return len(self.critic_scales) == 1 and self.recipe.close_up_share > 0

    @property
    def trained_against(self) -> tuple[str, ...]:
        """The pretrained image networks used in training, whose metrics would therefore be biased."""
        recipe = self.recipe
        names = {name for scale in self.critic_scales for name in (recipe.backbone, recipe.extra_backbones.get(scale))}
        if self.text.encoder in ("word", "char_cnn_rnn") and self.text.features == "resnet18":
            names.add("resnet18")
        families = {next((key for key in METRIC_NETWORKS if key in name), name) for name in filter(None, names)}
        return tuple(sorted(families))

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")
