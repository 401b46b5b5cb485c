"""Parallel branches in a CUDA graph."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor


def map_concurrently[Item, Output](
    function: Callable[[Item], Output], items: Sequence[Item], reference: Tensor
) -> list[Output]:
    """Apply `function` to independent `items`, on the device of `reference`.

    While a CUDA graph is being captured, each item gets its own stream, so that small kernels overlap on replay, in
    the backward pass too. `function` must not save an input's values for that pass unless the caller keeps the
    input alive, because the allocator could reuse its memory on the main stream.
    """
    if not (reference.is_cuda and torch.cuda.is_current_stream_capturing()):
        return list(map(function, items))
    main_stream, streams, results = torch.cuda.current_stream(), list(map(_get_stream, range(len(items)))), []
    for item, stream in zip(items, streams, strict=True):
        stream.wait_stream(main_stream)
        with torch.cuda.stream(stream):
            results.append(function(item))
    for stream in streams:
        main_stream.wait_stream(stream)
    return results


@cache
def _get_stream(index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream()
