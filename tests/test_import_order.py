"""Each package imports only the packages after it in `PACKAGE_ORDER`."""

import ast
from pathlib import Path

import hdgan

PACKAGE_ORDER = [
    "cli",
    "studies",
    "training",
    "evaluation",
    "inference",
    "metrics",
    "text",
    "models",
    "data",
    "runtime",
]


def iter_imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_packages_import_only_lower_layers():
    root, upward_imports = Path(hdgan.__file__).parent, []
    for path in root.glob("*/**/*.py"):
        allowed_packages = PACKAGE_ORDER[PACKAGE_ORDER.index(path.relative_to(root).parts[0]) :]
        for module in iter_imported_modules(path):
            top_level, _, remainder = module.partition(".")
            # The top-level names reach up to `training`, so only `cli` may use them.
            package = remainder.partition(".")[0] if remainder.partition(".")[0] in PACKAGE_ORDER else "cli"
            if top_level == "hdgan" and package not in allowed_packages:
                upward_imports.append((path, module))
    assert not upward_imports
