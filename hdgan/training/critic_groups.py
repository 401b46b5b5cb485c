"""The feature critics that a config defines."""

from hdgan.models.multi_scale import CriticGroup
from hdgan.models.stage_extractor import get_critic_backbone
from hdgan.training.config import RunConfig


def get_critic_groups(config: RunConfig) -> tuple[CriticGroup, ...]:
    """Return the groups in the order of their critics' numbers.

    The smallest side output has critics on the backbone's first three stages, and each larger one on all four.
    """
    recipe = config.recipe
    groups: list[CriticGroup] = []

    def add_group(backbone: str, scale: int, input_size: int, stages: slice, is_high_res: bool = False) -> None:
        first_number = 1 + sum(len(group.stages) for group in groups)
        text_weight = recipe.close_up_text_match_weight if is_high_res else recipe.text_match_weight
        all_stages = get_critic_backbone(backbone).stages
        selected_stages = all_stages[stages] or all_stages
        groups.append(CriticGroup(backbone, scale, input_size, selected_stages, first_number, text_weight, is_high_res))

    for index, scale in enumerate(config.critic_scales):
        input_size = (
            scale // 2 if config.has_high_res_critics and scale > recipe.close_up_max_upsampled_scale else scale
        )
        add_group(recipe.backbone, scale, input_size, slice(4 if index else 3))
        if config.has_high_res_critics:
            add_group(recipe.backbone, scale, 2 * input_size, slice(1, 4), is_high_res=True)
        if extra_backbone := recipe.extra_backbones.get(scale):
            add_group(extra_backbone, scale, scale, slice(4))
    return tuple(groups)
