"""All-pairs computations in chunks: a 30,000 x 30,000 matrix would take 3.6 GB.

Loops over chunks write into preallocated outputs. A small result that outlives its iteration splits the freed block
of the chunk's large temporaries, so that the heap grows with every chunk.
"""

import torch
from torch import Tensor

MAX_CHUNK_VALUES = 2**23


def split_into_chunks(rows: Tensor, column_count: int) -> tuple[Tensor, ...]:
    """Split `rows` so that each chunk, compared with `column_count` vectors, gives at most MAX_CHUNK_VALUES values."""
    return rows.split(max(1, MAX_CHUNK_VALUES // column_count))


class NearestNeighborIndex:
    """Exact Euclidean nearest-neighbor search in M x D vectors."""

    def __init__(self, vectors: Tensor) -> None:
        self.vectors, self._squared_norms = vectors, torch.linalg.vector_norm(vectors, dim=1).square()

    def find_nearest(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Return the distances and indices, both N x k, of the nearest vectors of N x D `queries`, nearest first."""
        squares, indices = queries.new_empty(len(queries), k), queries.new_empty(len(queries), k, dtype=torch.long)
        for chunk in split_into_chunks(torch.arange(len(queries)), len(self.vectors)):
            partial_squares = torch.addmm(self._squared_norms, queries[chunk], self.vectors.T, alpha=-2)
            squares[chunk], indices[chunk] = partial_squares.topk(k, largest=False)
        # A query's own norm does not affect its ranking, so it is added after the selection.
        squares += torch.linalg.vector_norm(queries, dim=1, keepdim=True).square()
        return squares.clamp_(min=0).sqrt_(), indices
