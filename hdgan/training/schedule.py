"""The budget, and every quantity that changes during a run, as pure functions of the train state."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from pydantic import NonNegativeFloat, NonNegativeInt
from pydantic.dataclasses import dataclass as validated_dataclass

from hdgan.models.multi_scale import CriticGroup
from hdgan.training.config import RunConfig
from hdgan.training.critic_groups import get_critic_groups


@validated_dataclass(frozen=True)
class TrainState:
    step: NonNegativeInt = 0  # Completed updates.
    seconds: NonNegativeFloat = 0.0  # Training time so far.
    # The step at which each scale after the first was activated. Stored, so that a raised budget deactivates none.
    activation_steps: tuple[NonNegativeInt, ...] = ()


class StepPlan(NamedTuple):
    """The structure of a step. Steps with equal plans run the same operators, so they can share a CUDA graph."""

    top_scale: int  # The largest active side output.
    discriminator_scales: tuple[int, ...]
    critic_groups: tuple[CriticGroup, ...]
    has_color_loss: bool


class StepScalars[Value](NamedTuple):
    """The scheduled values of a step: floats here, and 0-dimensional device tensors inside the step."""

    discriminator_lr: Value
    generator_lr: Value
    ema_weight: Value  # 1 minus the decay.
    color_weight: Value
    top_scale_weight: Value  # Of the critics of `StepPlan.top_scale`, in the generator's loss.


class StepSettings(NamedTuple):
    plan: StepPlan
    scalars: StepScalars[float]


@dataclass(frozen=True)
class Schedule:
    config: RunConfig
    steps_per_epoch: int

    def get_step_settings(self, state: TrainState) -> StepSettings:
        """Return the active networks, the learning rates and the loss weights for the update after `state`."""
        config, recipe, step = self.config, self.config.recipe, state.step
        top_scale = self._activation_order[len(state.activation_steps)]
        steps_since_activation = step + 1 - state.activation_steps[-1] if state.activation_steps else None
        high_res_warmup = self._get_high_res_warmup(state)
        skips_nested = recipe.feature_critics and (step + 1) % recipe.nested_every
        has_color_loss = step < recipe.warm_start_steps and not config.init.model
        plan = StepPlan(
            top_scale,
            tuple(scale for scale in config.trained_scales if scale <= top_scale and not skips_nested),
            tuple(g for g in self._critic_groups if g.scale <= top_scale and (high_res_warmup or not g.is_high_res)),
            has_color_loss,
        )

        # The generator's learning rate warms up while new discriminators are untrained.
        is_fine_tuning = config.init.model and not config.init.grow
        warmup = min(1, (step + 1) / recipe.fine_tune_warmup_steps) if is_fine_tuning else high_res_warmup or 1
        learning_rate = self.get_learning_rate(state)
        scalars = StepScalars[float](
            discriminator_lr=recipe.discriminator_lr_ratio * learning_rate,
            generator_lr=warmup * learning_rate,
            ema_weight=1 - min(recipe.average, (step + 2) / (step + 11)),  # The warmup discards the initial weights.
            color_weight=recipe.warm_start_weight * (1 - step / recipe.warm_start_steps) if has_color_loss else 0,
            top_scale_weight=min(1, steps_since_activation / recipe.scale_warmup_steps)
            if steps_since_activation
            else 1,
        )
        return StepSettings(plan, scalars)

    def advance_state(self, state: TrainState, seconds: float) -> TrainState:
        """Return the state after one more update, with any scale that is due activated."""
        step, later_scale_count = state.step + 1, len(self._activation_order) - 1
        progress, activation_steps = self.get_progress(TrainState(step, seconds)), state.activation_steps
        for index in range(len(activation_steps), later_scale_count):
            if progress >= self.config.recipe.progressive_fraction * (index + 1) / later_scale_count:
                activation_steps += (step,)
        return TrainState(step, seconds, activation_steps)

    def get_progress_by_budget(self, state: TrainState) -> dict[str, float]:
        """Return the used fraction of each budget, by its setting."""
        train = self.config.train
        budgets = {
            "max_steps": (state.step, train.max_steps),
            "max_epochs": (state.step / self.steps_per_epoch, train.max_epochs),
            "max_minutes": (state.seconds / 60, train.max_minutes),
        }
        return {f"train.{key}={limit}": used / limit for key, (used, limit) in budgets.items() if limit}

    def get_progress(self, state: TrainState) -> float:
        """Return the largest used fraction of any budget. Training ends at 1."""
        return max(self.get_progress_by_budget(state).values())

    def get_learning_rate(self, state: TrainState) -> float:
        recipe = self.config.recipe
        period = recipe.halve_every_epochs
        learning_rate = recipe.learning_rate * 0.5 ** (state.step // self.steps_per_epoch // period if period else 0)
        if recipe.decay_share:
            learning_rate *= min(1, recipe.min_lr_factor + (1 - self.get_progress(state)) / recipe.decay_share)
        return learning_rate

    @property
    def depends_on_budget(self) -> bool:
        return (
            bool(self.config.recipe.decay_share) or self.config.has_high_res_critics or len(self._activation_order) > 1
        )

    @cached_property
    def _critic_groups(self) -> tuple[CriticGroup, ...]:
        return get_critic_groups(self.config)

    @cached_property
    def _activation_order(self) -> tuple[int, ...]:
        """The successive top scales. A run that starts from a trained model has all scales active at once."""
        config = self.config
        is_progressive = config.recipe.progressive_fraction and not config.init.model
        return (config.critic_scales if is_progressive else ()) or (config.model.top_scale,)

    def _get_high_res_warmup(self, state: TrainState) -> float:
        """Return a factor in [0, 1], which is 0 while the high-resolution critics are inactive."""
        recipe = self.config.recipe
        if not self.config.has_high_res_critics or self.config.init.model:
            return float(self.config.has_high_res_critics)
        by_progress = (self.get_progress(state) - (1 - recipe.close_up_share)) / recipe.close_up_warmup_fraction
        by_step = (state.step - recipe.close_up_min_step) / recipe.close_up_warmup_steps
        return max(0, min(1, by_progress, by_step))
