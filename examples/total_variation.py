"""A new loss, with a setting.

hdgan train --plugin examples/total_variation.py data=demo \\
    +recipe.extra_losses.total_variation=0.1 +plugins.total_variation.power=2
"""

from pydantic import PositiveFloat

import hdgan


class TotalVariationSettings(hdgan.Settings):
    power: PositiveFloat = 1


@hdgan.register_loss("total_variation", settings=TotalVariationSettings)
def compute_total_variation(context, settings):
    """Penalize the differences between adjacent pixels of the top output. It is logged as g_total_variation."""
    images = context.fake_images[-1].float()  # N x 3 x S x S in [-1, 1]
    return sum(images.diff(dim=dim).abs().pow(settings.power).mean() for dim in (-2, -1))
