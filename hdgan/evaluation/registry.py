"""The registry of metrics. It imports no torch, so that `--help` and `hdgan compare` start quickly."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from hdgan.runtime.errors import UserError
from hdgan.runtime.registry import Decorator, Registry
from hdgan.runtime.settings import Settings

if TYPE_CHECKING:
    from hdgan.evaluation.context import MetricContext
    from hdgan.metrics.estimate import Estimate

type Direction = Literal["higher", "lower"]
type BaselineSplit = Literal["test", "train"] | None

COPYING_METRIC = "copying"


@dataclass(frozen=True)
class MetricSpec:
    """A metric's function, and the arguments of `register_metric`."""

    compute: Callable[..., float | Estimate]
    better: Direction
    network: str | None
    min_samples: int
    baseline_split: BaselineSplit
    settings_type: type[Settings] | None = None

    @property
    def compares_with_test_images(self) -> bool:
        return self.baseline_split == "train"


METRICS = Registry[MetricSpec]("metric")


def register_metric(
    name: str,
    *,
    better: Direction = "higher",
    network: str | None = None,
    min_samples: int = 2,
    baseline_split: BaselineSplit = "test",
    settings: type[Settings] | None = None,
) -> Decorator:
    """Return a decorator that registers a function from a `MetricContext` to a float or an `Estimate`.

    Args:
        name: The name for `--metrics` and `evaluate.metrics`.
        better: Whether a "higher" or a "lower" value is better.
        network: The backbone whose features `context.get_features` returns, such as "inception" or "dino".
        min_samples: With fewer samples, the metric is skipped.
        baseline_split: The function is called again with real images of this split in place of the samples, unless
            it is None. Use "train" if the metric compares with the references; `min_samples` then applies to those too.
        settings: The type of the config section `plugins.NAME`, which the function gets as its argument `settings`.
    """
    METRICS.register(name, settings)  # Validates `name`, also where the decorator is used without arguments.
    if better not in ("higher", "lower"):
        raise UserError(f'The metric {name!r} has better={better!r}. Use "higher" or "lower".')
    if baseline_split not in ("test", "train", None):
        raise UserError(f'The metric {name!r} has baseline_split={baseline_split!r}. Use "test", "train" or None.')

    def decorate(function: Any) -> Any:
        spec = MetricSpec(function, better, network, min_samples, baseline_split, settings)
        METRICS.add(name, spec, function.__module__, settings)
        return function

    return decorate


def is_higher_better(name: str) -> bool:
    return METRICS.require(name).better == "higher"


def _run_builtin_metric(name: str, context: MetricContext) -> Estimate:
    from hdgan.evaluation.metric_runners import METRIC_RUNNERS  # Imports torch.

    return METRIC_RUNNERS[name](context)


# Name -> (better, network, min_samples, baseline_split)
_BUILTIN_PROPERTIES: dict[str, tuple[Direction, str | None, int, BaselineSplit]] = {
    "is": ("higher", "inception", 100, "test"),
    "is_fitted": ("higher", "inception", 100, "test"),
    "ms_ssim": ("lower", None, 10, "test"),
    "ms_ssim_class": ("lower", None, 10, "test"),
    "vs": ("higher", "inception_resnet", 20, "test"),
    "r_precision": ("higher", "inception_resnet", 50, "test"),
    "class_accuracy": ("higher", "dino", 20, "test"),
    "fid": ("lower", "inception", 100, "train"),
    "kid": ("lower", "inception", 50, "train"),
    "fd_dino": ("lower", "dino", 100, "train"),
    "precision": ("higher", "inception", 100, "train"),
    "recall": ("higher", "inception", 100, "train"),
    COPYING_METRIC: ("lower", "resnet18", 20, "test"),
    "agreement": ("higher", None, 10, None),
    "ms_ssim_hdgan": ("lower", None, 10, "test"),
    "ms_ssim_class_hdgan": ("lower", None, 10, "test"),
}
for _name, _properties in _BUILTIN_PROPERTIES.items():
    METRICS.add(_name, MetricSpec(partial(_run_builtin_metric, _name), *_properties), __name__)

BUILTIN_METRICS = tuple(_BUILTIN_PROPERTIES)  # Unlike listing METRICS, reading this imports no entry point.
DEFAULT_METRICS = tuple(name for name in BUILTIN_METRICS if not name.endswith("_hdgan"))
