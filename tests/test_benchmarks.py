import importlib
import pkgutil

import pytest

import benchmarks


@pytest.mark.parametrize("name", [module.name for module in pkgutil.iter_modules(benchmarks.__path__)])
def test_benchmark_imports_and_has_a_description(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__
