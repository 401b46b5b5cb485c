"""Reading state dicts in the file format of PyTorch before 1.6, for which `torch.load` would run the file's code.

The file consists of five pickles (the fourth is the dict, the fifth lists its storage keys) and the storage data.
"""

import pickle
from collections import OrderedDict
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from hdgan.data.safe_pickle import validate_memo_indices

MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
STORAGE_DTYPES = {
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
}


class _TensorPlaceholder(NamedTuple):
    """The placeholder of a tensor until the storages are read, so that a declared shape allocates no memory."""

    storage_key: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _RestrictedUnpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, dtypes: dict[str, torch.dtype]) -> None:
        super().__init__(file, encoding="latin1")
        self.dtypes = dtypes

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return lambda *items: OrderedDict(*items)
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *arguments: _TensorPlaceholder(*arguments[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name in STORAGE_DTYPES:
                return name
        raise pickle.UnpicklingError(f"{module}.{name} is not an allowed global")

    def persistent_load(self, reference: Any) -> str:
        _, storage_type, key, _, _, view_metadata = reference
        if view_metadata is not None:
            raise pickle.UnpicklingError("storage views are not supported")
        self.dtypes[key] = STORAGE_DTYPES[storage_type]
        return key


def load_legacy_state_dict(file: BinaryIO) -> Any:
    """Return the object in `file`, with a dict's placeholders replaced by tensors. Imports and runs nothing."""
    dtypes: dict[str, torch.dtype] = {}
    magic_number, _, _, state, storage_keys = (_load_pickle(file, dtypes) for _ in range(5))
    if magic_number != MAGIC_NUMBER:
        raise ValueError("not a PyTorch file")
    storages = _parse_storages(bytearray(file.read()), {key: dtypes[key] for key in storage_keys})
    if not isinstance(state, dict):
        return state
    return {
        name: storages[value.storage_key].as_strided(value.shape, value.strides, value.offset)
        if type(value) is _TensorPlaceholder
        else value
        for name, value in dict.items(state)
    }


def _load_pickle(file: BinaryIO, dtypes: dict[str, torch.dtype]) -> Any:
    validate_memo_indices(file)
    return _RestrictedUnpickler(file, dtypes).load()


def _parse_storages(data: bytearray, dtypes: dict[str, torch.dtype]) -> dict[str, Tensor]:
    """Split `data` into storages. Each has an 8-byte little-endian element count, followed by its elements."""
    storages, offset = {}, 0
    for key, dtype in dtypes.items():
        element_count = int.from_bytes(data[offset : offset + 8], "little")
        storages[key] = torch.frombuffer(data, dtype=dtype, count=element_count, offset=offset + 8).clone()
        offset += 8 + element_count * dtype.itemsize
    return storages
