"""Building generators and discriminators by their registered names."""

from collections.abc import Callable

from hdgan.models.base import BaseDiscriminator, BaseGenerator
from hdgan.models.config import ModelConfig
from hdgan.models.discriminator import Discriminator
from hdgan.models.generator import Generator
from hdgan.runtime.errors import UserError
from hdgan.runtime.registry import PluginSettings, Registry

GENERATORS = Registry[Callable[..., BaseGenerator]]("generator")
DISCRIMINATORS = Registry[Callable[..., BaseDiscriminator]]("discriminator")
register_generator, register_discriminator = GENERATORS.register, DISCRIMINATORS.register

register_generator("hdgan")(Generator)
register_discriminator("hdgan")(Discriminator)


def build_generator(config: ModelConfig, text_dim: int, plugin_settings: PluginSettings) -> BaseGenerator:
    name = config.generator
    generator = GENERATORS.bind_settings(name, plugin_settings)(config, text_dim)
    if not isinstance(generator, BaseGenerator):
        raise UserError(f"The generator {name!r} must be a subclass of hdgan.BaseGenerator.")
    if settings := GENERATORS.parse_settings(name, plugin_settings):
        generator.plugin_settings = {name: settings.model_dump(mode="json")}
    return generator


def build_discriminator(
    config: ModelConfig, scale: int, text_dim: int, plugin_settings: PluginSettings
) -> BaseDiscriminator:
    discriminator = DISCRIMINATORS.bind_settings(config.discriminator, plugin_settings)(config, scale, text_dim)
    if not isinstance(discriminator, BaseDiscriminator):
        raise UserError(f"The discriminator {config.discriminator!r} must be a subclass of hdgan.BaseDiscriminator.")
    return discriminator
