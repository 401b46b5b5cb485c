"""Train, sample and evaluate HDGAN text-to-image models."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hdgan.data.layouts.registry import register_layout as register_layout
    from hdgan.data.records import Record as Record
    from hdgan.evaluation.api import evaluate as evaluate
    from hdgan.evaluation.registry import register_metric as register_metric
    from hdgan.inference.api import load as load
    from hdgan.metrics.estimate import Estimate as Estimate
    from hdgan.models.base import BaseDiscriminator as BaseDiscriminator
    from hdgan.models.base import BaseGenerator as BaseGenerator
    from hdgan.models.registry import register_discriminator as register_discriminator
    from hdgan.models.registry import register_generator as register_generator
    from hdgan.models.stage_extractor import register_backbone as register_backbone
    from hdgan.runtime.errors import TrainingInterrupted as TrainingInterrupted
    from hdgan.runtime.errors import UserError as UserError
    from hdgan.runtime.plugins import load_plugins as load_plugins
    from hdgan.runtime.settings import Settings as Settings
    from hdgan.text.encoder import TextEncoder as TextEncoder
    from hdgan.text.registry import register_text_encoder as register_text_encoder
    from hdgan.training.api import resume as resume
    from hdgan.training.api import train as train
    from hdgan.training.callbacks import Callback as Callback
    from hdgan.training.callbacks import register_callback as register_callback
    from hdgan.training.loss import register_loss as register_loss

# Each name is imported on first use, so that `hdgan --help` starts without torch.
_MODULES_BY_EXPORT = {
    "train": "training.api",
    "resume": "training.api",
    "evaluate": "evaluation.api",
    "load": "inference.api",
    "load_plugins": "runtime.plugins",
    "Callback": "training.callbacks",
    "BaseGenerator": "models.base",
    "BaseDiscriminator": "models.base",
    "TextEncoder": "text.encoder",
    "Estimate": "metrics.estimate",
    "Record": "data.records",
    "Settings": "runtime.settings",
    "UserError": "runtime.errors",
    "TrainingInterrupted": "runtime.errors",
    "register_loss": "training.loss",
    "register_generator": "models.registry",
    "register_discriminator": "models.registry",
    "register_backbone": "models.stage_extractor",
    "register_text_encoder": "text.registry",
    "register_metric": "evaluation.registry",
    "register_layout": "data.layouts.registry",
    "register_callback": "training.callbacks",
}
__all__ = list(_MODULES_BY_EXPORT)


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_EXPORT:
        raise AttributeError(f"module 'hdgan' has no attribute {name!r}")
    return getattr(importlib.import_module(f"hdgan.{_MODULES_BY_EXPORT[name]}"), name)


def __dir__() -> list[str]:
    return __all__
