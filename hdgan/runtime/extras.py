"""Libraries that only some commands need."""

from importlib.util import find_spec

from hdgan.runtime.errors import UserError

EXTRAS = {
    "mlflow": ("mlflow", "sqlalchemy", "alembic"),
    "wandb": ("wandb",),
    "onnx": ("onnx", "onnxruntime", "onnxscript"),
    "parquet": ("pyarrow",),
    "serve": ("flask", "waitress"),
}


def require_extra(name: str, purpose: str) -> None:
    if missing_libraries := [library for library in EXTRAS[name] if not find_spec(library)]:
        raise UserError(
            f"{purpose} needs hdgan's `{name}` extra. Run `pip install {' '.join(missing_libraries)}`, "
            f"or `pip install '.[{name}]'` in hdgan's directory."
        )
