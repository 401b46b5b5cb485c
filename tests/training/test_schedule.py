import pytest

from hdgan.training.critic_groups import get_critic_groups
from hdgan.training.schedule import Schedule, TrainState
from tests.helpers import make_config


def make_schedule(*overrides):
    return Schedule(make_config("train.max_steps=10000", *overrides), steps_per_epoch=100)


def test_learning_rate_follows_the_paper():
    schedule = Schedule(make_config("experiment=paper_birds"), steps_per_epoch=885)
    rates = [schedule.get_learning_rate(TrainState(step)) for step in (0, 88_499, 88_500, 442_499)]
    assert rates == [2e-4, 2e-4, 1e-4, 1.25e-5]
    assert schedule.get_progress(TrainState(442_499)) < 1 == schedule.get_progress(TrainState(442_500))


def test_learning_rate_decays_linearly_to_its_minimum():
    schedule = make_schedule("recipe.learning_rate=1", "recipe.decay_share=0.2", "recipe.min_lr_factor=0.05")
    rates = [schedule.get_learning_rate(TrainState(step)) for step in (0, 8000, 9000, 10000)]
    assert rates == pytest.approx([1, 1, 0.55, 0.05])


@pytest.mark.parametrize(("critics", "expected"), [(True, [4]), (False, [0, 1, 2, 3, 4])])
def test_nested_interval_applies_only_with_critics(critics, expected):
    schedule = make_schedule(f"recipe.feature_critics={critics}")
    assert [s for s in range(5) if schedule.get_step_settings(TrainState(s)).plan.discriminator_scales] == expected


@pytest.mark.parametrize(
    ("overrides", "step", "warmup", "has_high_res_critics"),
    [
        ([], 6999, 1, False),
        ([], 7200, 0.5, True),
        ([], 9999, 1, True),
        (["train.max_steps=1200"], 999, 1, False),
        (["train.max_steps=1200"], 1075, 0.5, True),
        (["recipe.close_up_share=0"], 9999, 1, False),
        (["recipe.feature_critics=false"], 7200, 1, False),
        (["model=large"], 7200, 1, False),
        (["init.model=earlier"], 99, 0.5, True),
        (["init.model=earlier", "init.grow=true"], 0, 1, True),
    ],
)
def test_generator_lr_warms_up_when_critics_are_added(overrides, step, warmup, has_high_res_critics):
    plan, scalars = make_schedule(*overrides).get_step_settings(TrainState(step))
    assert scalars.generator_lr / scalars.discriminator_lr == pytest.approx(warmup)
    assert any(group.is_high_res for group in plan.critic_groups) == has_high_res_critics


def test_color_weight_and_ema_weight_follow_the_step():
    schedule = make_schedule("recipe.warm_start_steps=4", "recipe.warm_start_weight=30", "recipe.average=0.995")
    settings = [schedule.get_step_settings(TrainState(step)) for step in (0, 2, 4, 5000)]
    assert [scalars.color_weight for _, scalars in settings] == [30, 15, 0, 0]
    assert [plan.has_color_loss for plan, _ in settings] == [True, True, False, False]
    assert [scalars.ema_weight for _, scalars in settings] == pytest.approx([9 / 11, 9 / 13, 9 / 15, 0.005])


def test_slow_first_step_does_not_change_the_objective():
    schedule = Schedule(make_config("train.max_minutes=10"), steps_per_epoch=100)
    assert schedule.get_step_settings(TrainState(1, seconds=89)) == schedule.get_step_settings(TrainState(1, seconds=1))


def test_schedule_activates_scales_in_order_with_eight_distinct_plans():
    schedule = make_schedule("model=large", "recipe.progressive_fraction=0.3", "recipe.scale_warmup_steps=40")
    state, settings = TrainState(), []
    while schedule.get_progress(state) < 1:
        settings.append(schedule.get_step_settings(state))
        state = schedule.advance_state(state, seconds=0)
    assert [plan.top_scale for plan, _ in settings] == [64] * 1500 + [128] * 1500 + [256] * 7000
    assert [settings[step].scalars.top_scale_weight for step in (0, 1500, 1519, 1539, 3000)] == [
        1,
        0.025,
        0.5,
        1,
        0.025,
    ]
    assert all(group.scale <= plan.top_scale for plan, _ in settings for group in plan.critic_groups)
    assert len({plan for plan, _ in settings}) == 8


def test_fine_tuning_starts_with_every_scale():
    assert make_schedule("model=large", "init.model=earlier").get_step_settings(TrainState()).plan.top_scale == 256


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["model=small"], [(64, 64, 3), (64, 128, 3)]),
        (["model=medium", "recipe.critic_min_scale=null"], [(128, 64, 3), (128, 128, 3)]),
        (["model=large"], [(64, 64, 3), (128, 128, 4), (256, 256, 4)]),
        (
            ["model=large", "+recipe.extra_backbones.128=vit"],
            [(64, 64, 3), (128, 128, 4), (128, 128, 4), (256, 256, 4)],
        ),
        (["model=large", "recipe=paper"], []),
    ],
)
def test_critic_groups_follow_the_scales(overrides, expected):
    groups = get_critic_groups(make_config(*overrides))
    assert [(group.scale, group.input_size, len(group.stages)) for group in groups] == expected
    names = [name for group in groups for name in group.names]
    assert names == [f"critic_{number + 1}" for number in range(len(names))]


def test_discriminator_learning_rate_follows_the_schedule():
    overrides = "recipe=paper", "recipe.discriminator_learning_rate=8e-4", "train.max_steps=1000"
    scalars = Schedule(make_config(*overrides), steps_per_epoch=1).get_step_settings(TrainState(100)).scalars
    assert (scalars.generator_lr, scalars.discriminator_lr) == pytest.approx((1e-4, 4e-4))
