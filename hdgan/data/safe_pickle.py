"""Reading pickles of plain data and NumPy arrays. Nothing that a pickle names is imported or run."""

import math
import pickle
import pickletools
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from hdgan.runtime.errors import UserError


def load_pickle(path: Path) -> Any:
    """Return the list, dict or array in `path`. Python 2 strings are decoded as Latin-1."""
    try:
        with path.open("rb") as file:
            validate_memo_indices(file)
            return _unwrap_proxies(_Unpickler(file).load(), {})
    except Exception as error:  # A damaged pickle can raise any exception type.
        reason = str(error) or type(error).__name__
        raise UserError(
            f"{path} is not a pickle of plain data ({reason:.200}). Get it again from its source."
        ) from None


def validate_memo_indices(file: BinaryIO) -> None:
    """Check the next pickle in `file`: an unpickler allocates its memo up to any index, which can take 64 GiB."""
    start_position = file.tell()
    for opcode_count, (opcode, argument, _) in enumerate(pickletools.genops(file), 1):
        if opcode.name.endswith("PUT") and int(argument or 0) > opcode_count:
            raise pickle.UnpicklingError(f"the memo index {argument} is out of range")
    file.seek(start_position)


class _DtypeProxy:
    """A proxy for `numpy.dtype`, whose own pickled state can declare raw bytes to be object pointers."""

    def __init__(self, code: str, *_: object) -> None:
        self.target = np.dtype(str.strip(code))
        if self.target.kind not in "biufSU" or not 0 < self.target.itemsize <= 4096:
            raise pickle.UnpicklingError(f"arrays of type {code} are not allowed")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.target = self.target.newbyteorder(state[1])


class _ArrayProxy:
    """A proxy for an array until its bytes are read, so that a declared shape allocates no memory."""

    target: np.ndarray

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, is_fortran, data = state[-4:]
        self.target = _build_array(data, dtype, shape, "F" if is_fortran else "C")


def _build_array(data: Any, dtype: _DtypeProxy, shape: tuple[int, ...], order: Any, *_: object) -> np.ndarray:
    values = np.frombuffer(_encode_latin1(data) if isinstance(data, str) else data, dtype.target)
    if not math.prod(map(int, shape)) and any(size > 1 for size in shape[:1]):
        raise pickle.UnpicklingError("an array has rows without values")
    return values.reshape(shape, order=order)


def _build_scalar(dtype: _DtypeProxy, data: bytes | str) -> object:
    return _build_array(data, dtype, (), "C").item()


def _encode_latin1(text: str = "", *_: object) -> bytes:
    return text.encode("latin1")


def _unwrap_proxies(value: Any, memo: dict[int, Any]) -> Any:
    """Replace the proxies in `value`. `memo` prevents exponential growth when lists are referenced repeatedly."""
    if isinstance(value, _ArrayProxy):
        return value.target
    if isinstance(value, list | tuple | dict) and id(value) not in memo:
        if isinstance(value, dict):
            memo[id(value)] = {key: _unwrap_proxies(item, memo) for key, item in value.items()}
        else:
            memo[id(value)] = [_unwrap_proxies(item, memo) for item in value]
    return memo.get(id(value), value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: Any) -> None:
        super().__init__(file, encoding="latin1")

    def find_class(self, module: str, name: str) -> Any:
        match module.replace("._core", ".core"), name:
            case ("numpy", "ndarray") | ("numpy.core.multiarray", "_reconstruct"):
                constructor: Any = _ArrayProxy
            case "numpy", "dtype":
                constructor = _DtypeProxy
            case "numpy.core.multiarray", "scalar":
                constructor = _build_scalar
            case "numpy.core.numeric", "_frombuffer":
                constructor = _build_array
            case ("_codecs", "encode") | ("__builtin__" | "builtins", "bytes"):
                constructor = _encode_latin1
            case _:
                raise pickle.UnpicklingError(f"it references {module}.{name}, which could run code")
        # A pickle can set attributes on the returned object, so that is a new wrapper each time.
        return lambda *arguments: constructor(*arguments)
