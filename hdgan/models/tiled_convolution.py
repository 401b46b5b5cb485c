"""Convolution as matrix products over tiles, for a CPU in fp32, where oneDNN's gradients are several times slower.

Each overlapping input tile is transformed to P points, each point's channels are multiplied by one matrix, and the
P results are transformed to an output tile (Winograd's algorithm; Lavin and Gray, 2016). Without the transforms, this
is im2col. The backward pass applies the transposes of the same linear maps.
"""

import math
from collections.abc import Callable
from functools import cache, lru_cache, wraps
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hdgan.models.padding import fold_border_gradient, pad_border

TILES_PER_BLOCK = 256  # Enough rows for an efficient matrix product, and few enough to stay in the cache.


class Tiling(NamedTuple):
    input_size: int
    stride: int  # Between input tiles.
    output_size: int  # Output tiles do not overlap. 1 means im2col.
    padding: int = 1  # 0 or 1.


WINOGRAD = Tiling(6, 4, 4)  # F(4 x 4, 3 x 3): 36 multiplications in place of 144.
WINOGRAD_UPSAMPLE = Tiling(4, 2, 4)  # The same after nearest x2 upsampling, which makes 11 of the 36 points zero.


class Transforms(NamedTuple):
    """Along one axis."""

    input: Tensor  # p x input_size
    weight: Tensor  # p x 3
    output: Tensor  # output_size x p


class TileBlock(NamedTuple):
    """The T tiles of one matrix product: whole images, or a band of one image."""

    images: slice
    tile_rows: slice
    pixel_indices: Tensor  # Into the N * H * W input pixels, for each element of each tile.
    zero_indices: Tensor  # Into `pixel_indices`: the elements that are zero padding.


def _exclude_from_compilation[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.disable`, without importing the compiler with this module.

    Tracing would unroll the blocks, and would bypass the caches of `_list_blocks` and `_get_transforms`.
    """

    @wraps(function)
    def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
        return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return call_function


@_exclude_from_compilation
def convolve_tiled(x: Tensor, weight: Tensor, bias: Tensor | None, tiling: Tiling, inset: int | None) -> Tensor:
    """Convolve N x C x H x W with a weight from `transform_weight`. `inset` is as for `fold_border_gradient`."""
    pixels = x.permute(0, 2, 3, 1).contiguous()
    return _TiledConvolution.apply(pixels, weight, bias, tiling, inset).permute(0, 3, 1, 2)


@_exclude_from_compilation
def transform_weight(weight: Tensor, tiling: Tiling) -> Tensor:
    """O x C x 3 x 3 -> P x O x C. For im2col, O x C x k x k -> 1 x O x (k * k * C)."""
    if tiling.output_size == 1:
        return weight.permute(0, 2, 3, 1).flatten(1)[None]
    matrix = _get_transforms(tiling, weight.dtype).weight
    return (torch.kron(matrix, matrix) @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(-1, *weight.shape[:2])


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, tiling: Tiling, inset: int | None) -> Tensor:
    """On N x H x W x C tensors. With gradients enabled, autograd can differentiate it, though slowly."""
    size, workspace = tiling.output_size, _Workspace(x, tiling)
    tile_counts = ((length + 2 * tiling.padding - tiling.input_size) // tiling.stride + 1 for length in x.shape[1:3])
    y = x.new_empty(len(x), *(size * tile_count for tile_count in tile_counts), weight.shape[1])
    for block in _list_blocks(x.shape[:3], tiling, inset):
        values = workspace.multiply_matrices(workspace.gather_points(x, block), weight.mT)
        if size > 1:
            values = workspace.transform_tiles(workspace.transforms.output, values)
        tiles = _view_tiles(y[block.images], size, size, block.tile_rows)
        tiles.copy_(values.view_as(tiles) if bias is None else values.view_as(tiles).add_(bias))
    return y


class _TiledConvolution(torch.autograd.Function):
    """`_convolve`, with a fast first derivative."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, tiling: Tiling, inset: int | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.tiling, ctx.inset = tiling, inset
        return _convolve(x, weight, bias, tiling, inset)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), tiling = ctx.saved_tensors, ctx.tiling
        needs_x, needs_weight, needs_bias, _, _ = ctx.needs_input_grad
        grad_bias = grad.sum((0, 1, 2)) if needs_bias else None
        if torch.is_grad_enabled():  # create_graph=True, as in a gradient penalty.
            y = _convolve(x, weight, None, tiling, ctx.inset)
            grads = (
                torch.autograd.grad(y, t, grad, create_graph=True)[0] if t.requires_grad else None for t in (x, weight)
            )
            return *grads, grad_bias, None, None
        size, margin, (_, height, width, channels) = tiling.output_size, 2 * tiling.padding, x.shape
        grad_x, grad_weight, grad_padded = torch.empty_like(x) if needs_x else None, None, x.new_empty(0)
        input_workspace, output_workspace = _Workspace(x, tiling), _Workspace(x, tiling)
        for block in _list_blocks(x.shape[:3], tiling, ctx.inset):
            tiles = _view_tiles(grad[block.images], size, size, block.tile_rows)
            grad_points = output_workspace.get_buffer(*tiles.shape).copy_(tiles)
            if size > 1:
                grad_points = output_workspace.transform_tiles(output_workspace.transforms.output.T, grad_points)
            grad_points = grad_points.view(len(weight), -1, weight.shape[1])
            if needs_weight:
                factors = grad_points.mT, input_workspace.gather_points(x, block)
                grad_weight = torch.bmm(*factors) if grad_weight is None else grad_weight.baddbmm_(*factors)
            if grad_x is None:
                continue
            if block.tile_rows.start == 0:
                grad_padded.resize_(len(x[block.images]), height + margin, width + margin, channels).zero_()
            input_workspace.scatter_points(input_workspace.multiply_matrices(grad_points, weight), grad_padded, block)
            if block.tile_rows.stop * size >= grad.shape[1]:
                grad_x[block.images] = fold_border_gradient(grad_padded, ctx.inset, (1, 2) if margin else ())
        return grad_x, grad_weight, grad_bias, None, None


class _Workspace:
    """A chain of operations that alternate between two buffers, which stay in the cache as new tensors would not.

    A result is valid until the second operation after it.
    """

    def __init__(self, reference: Tensor, tiling: Tiling) -> None:
        self.tiling, self.transforms = tiling, _get_transforms(tiling, reference.dtype)
        self._buffers = [reference.new_empty(0), reference.new_empty(0)]

    def get_buffer(self, *shape: int) -> Tensor:
        self._buffers.reverse()
        if len(self._buffers[0]) < (element_count := math.prod(shape)):
            self._buffers[0] = self._buffers[0].new_empty(element_count)
        return self._buffers[0][:element_count].view(shape)

    def _get_output(self, *shape: int) -> Tensor | None:
        """Return an `out` argument. Autograd does not support one."""
        return None if torch.is_grad_enabled() else self.get_buffer(*shape)

    def multiply_matrices(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.bmm(left, right, out=self._get_output(len(left), left.shape[1], right.shape[2]))

    def transform_tiles(self, matrix: Tensor, tiles: Tensor) -> Tensor:
        """Apply an m x n `matrix` along both leading axes of n x n x M values, and return m x m x M."""
        output_count, input_count = matrix.shape
        rows = self.multiply_matrices(matrix[None], tiles.view(1, input_count, -1))
        return self.multiply_matrices(matrix.expand(output_count, -1, -1), rows.view(output_count, input_count, -1))

    def gather_points(self, x: Tensor, block: TileBlock) -> Tensor:
        """Return the P x T x C points of `block`. For im2col, 1 x T x (k * k * C)."""
        output = self._get_output(len(block.pixel_indices), x.shape[3])
        values = torch.index_select(x.flatten(0, 2), 0, block.pixel_indices, out=output)
        values.index_fill_(0, block.zero_indices, 0)
        tile_count = len(values) // self.tiling.input_size**2
        if self.tiling.output_size == 1:
            return values.view(1, tile_count, -1)
        return self.transform_tiles(self.transforms.input, values).view(-1, tile_count, x.shape[3])

    def scatter_points(self, grad_points: Tensor, grad_padded: Tensor, block: TileBlock) -> None:
        """Add the transpose of `gather_points` to `grad_padded`, the padded input gradient of the block's images."""
        size, stride = self.tiling.input_size, self.tiling.stride
        tiles = _view_tiles(grad_padded, size, stride, block.tile_rows)
        if self.tiling.output_size == 1:
            values = grad_points.view(*tiles.shape[2:5], size, size, -1).permute(3, 4, 0, 1, 2, 5)
        else:
            values = self.transform_tiles(self.transforms.input.T, grad_points).view_as(tiles)
        for row, column in product(range(0, size, stride), repeat=2):  # No elements of one such slice overlap.
            index = slice(row, row + stride), slice(column, column + stride)
            tiles[index].add_(values[index])


def _view_tiles(x: Tensor, size: int, stride: int, tile_rows: slice) -> Tensor:
    """N x H x W x C -> size x size x N x tile rows x tile columns x C, without copying."""
    return x.unfold(1, size, stride)[:, tile_rows].unfold(2, size, stride).permute(4, 5, 0, 1, 2, 3)


@lru_cache(maxsize=128)
@torch.inference_mode(False)
def _list_blocks(shape: tuple[int, int, int], tiling: Tiling, inset: int | None) -> list[TileBlock]:
    """Partition the tiles of an input whose first dimensions are `shape`, N x H x W."""
    count, height, width = shape
    indices = torch.arange(count * height * width).view(count, 1, height, width)
    if tiling.padding:
        indices = F.pad(indices, (1, 1, 1, 1), value=-1) if inset is None else pad_border(indices, inset)
    tiles = _view_tiles(indices.permute(0, 2, 3, 1), tiling.input_size, tiling.stride, slice(None))
    row_count, column_count = tiles.shape[3:5]
    rows_per_block = max(1, TILES_PER_BLOCK // column_count)
    images_per_block = max(1, rows_per_block // row_count)
    blocks = []
    for image, row in product(range(0, count, images_per_block), range(0, row_count, rows_per_block)):
        images, tile_rows = slice(image, image + images_per_block), slice(row, row + rows_per_block)
        selected = tiles[:, :, images, tile_rows, :, 0]
        selected = (selected if tiling.output_size > 1 else selected.permute(2, 3, 4, 0, 1)).flatten()
        blocks.append(TileBlock(images, tile_rows, selected.clamp(min=0), (selected < 0).nonzero().flatten()))
    return blocks


@cache
@torch.inference_mode(False)
def _get_transforms(tiling: Tiling, dtype: torch.dtype) -> Transforms:
    """Toom-Cook multiplication at 0, 1, -1, 2, -2 and infinity, transposed to give a correlation."""

    def make_evaluation_matrix(term_count: int) -> Tensor:
        powers = torch.linalg.vander(torch.tensor([0, 1, -1, 2, -2], dtype=torch.float64), N=term_count)
        return torch.cat([powers, torch.eye(term_count)[-1:]])

    input_matrix = make_evaluation_matrix(6).inverse().T
    if tiling == WINOGRAD_UPSAMPLE:
        input_matrix = input_matrix @ torch.eye(4, dtype=torch.float64)[[0, 1, 1, 2, 2, 3]]
    is_nonzero = input_matrix.abs().sum(1) > 1e-9
    matrices = input_matrix[is_nonzero], make_evaluation_matrix(3)[is_nonzero], make_evaluation_matrix(4)[is_nonzero].T
    return Transforms(*(matrix.to(dtype).contiguous() for matrix in matrices))
