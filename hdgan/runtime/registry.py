"""Components by name. Configs and models store only these names, so opening one imports no code that it selects."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Protocol

from hdgan.runtime.errors import UserError
from hdgan.runtime.plugins import is_builtin_module, load_entry_points
from hdgan.runtime.settings import Settings

type PluginSettings = Mapping[str, Mapping[str, Any]]  # The `plugins` config section: values by component name.


class Decorator(Protocol):
    def __call__[Decorated](self, component: Decorated, /) -> Decorated: ...


class Registry[Component](Mapping[str, Component]):
    """The components of one `kind`, such as "loss", in the order of registration.

    Installed entry points are loaded when a name is missing, or when all names are listed.
    """

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._components: dict[str, Component] = {}
        self._settings_types: dict[str, type[Settings]] = {}
        self._module_names: dict[str, str] = {}

    def register(self, name: str, settings: type[Settings] | None = None) -> Decorator:
        """Return a decorator that registers a function or class as `name`.

        With `settings`, the config section `plugins.NAME` is validated against that type, and the component is
        called with the result as its keyword argument `settings`.
        """
        self._check_name(name)

        def decorate(component: Any) -> Any:
            self.add(name, component, component.__module__, settings)
            return component

        return decorate

    def add(self, name: str, component: Component, module_name: str, settings: type[Settings] | None = None) -> None:
        """Register `component`. Only `module_name` can register `name` again, as a rerun notebook cell does."""
        self._check_name(name)
        if settings and not (isinstance(settings, type) and issubclass(settings, Settings)):
            raise UserError(f"The settings of the {self.kind} {name!r} must be a subclass of hdgan.Settings.")
        if self._module_names.setdefault(name, module_name) != module_name:
            raise UserError(
                f"{module_name} registers the {self.kind} {name!r}, which {self._module_names[name]} has already "
                "registered. Use another name."
            )
        self._components[name] = component
        self._settings_types.pop(name, None)
        if settings:
            self._settings_types[name] = settings

    def require(self, name: object, source: object = None) -> Component:
        """Return the component `name`, or raise UserError. `source` is the key or file that has the name."""
        if not isinstance(name, str) or name not in self:
            raise UserError(
                f"{f'{source}: there' if source else 'There'} is no {self.kind} {name!r:.80}. Use {', '.join(self)}, "
                "or load the plugin that registers it with --plugin."
            )
        return self[name]

    def is_builtin(self, name: str) -> bool:
        return is_builtin_module(self._module_names.get(name, ""))

    def parse_settings(self, name: str, plugin_settings: PluginSettings) -> Settings | None:
        """Return the validated settings of the component `name`, or None if it declares none."""
        self.require(name)
        settings_type = self._settings_types.get(name)
        return settings_type.parse(plugin_settings.get(name, {}), f"plugins.{name}") if settings_type else None

    def bind_settings(self, name: str, plugin_settings: PluginSettings) -> Any:
        """Return the callable component `name`, with its settings applied if it declares any."""
        component: Any = self.require(name)
        settings = self.parse_settings(name, plugin_settings)
        return component if settings is None else partial(component, settings=settings)

    def _check_name(self, name: str) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
            raise UserError(
                f"A {self.kind} name must consist of letters, digits and underscores, and start with a letter; "
                f'got {name!r:.80}. Pass it to the decorator, as in ("my_name").'
            )

    def __getitem__(self, name: str) -> Component:
        if name not in self._components:
            load_entry_points()
        return self._components[name]

    def __iter__(self) -> Iterator[str]:
        load_entry_points()
        return iter(self._components)

    def __len__(self) -> int:
        load_entry_points()
        return len(self._components)
