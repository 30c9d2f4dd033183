"""A matrix that is read in blocks of rows, and kept in memory only if it is a single block."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

import numpy as np

from conceptfilter.runtime.shards import Shard
from conceptfilter.spectral.arrays import (
    Array,
    compute_eigenpairs,
    create_empty,
    create_zeros,
    get_namespace,
    map_slices,
    split_range,
    to_device_like,
    use_float32_products,
)


class RowBlocks:
    """`read(i)` returns the rows `slices[i]`, with the dtype and device of `like`. Each pass reads the blocks again.

    The slices cover this shard's rows only. `sum_blocks` and `to_dense` reduce over all shards.
    """

    def __init__(
        self, read: Callable[[int], Array], slices: list[slice], shape: tuple[int, int], shard: Shard, like: Array
    ) -> None:
        self.slices, self.shape, self.shard, self.like = slices, shape, shard, like
        # Caching the last block lets a matrix and the matrices derived from it share one pass.
        self._read_block = lru_cache(maxsize=1)(read)

    def __iter__(self) -> Iterator[Array]:
        return map(self._read_block, range(len(self.slices)))

    @property
    def is_wide(self) -> bool:
        return self.shape[0] < self.shape[1]

    def map_blocks(self, function: Callable[[Array], Array], column_count: int) -> RowBlocks:
        shape = self.shape[0], column_count
        return RowBlocks(lambda index: function(self._read_block(index)), self.slices, shape, self.shard, self.like)

    def matmul(self, right: Array) -> RowBlocks:
        return self.map_blocks(lambda block: block @ right, right.shape[1])

    def partition_like(self, matrix: Array) -> RowBlocks:
        return RowBlocks(lambda index: matrix[self.slices[index]], self.slices, matrix.shape, self.shard, self.like)

    def apply_count_sketch(self, width: int, unsketched_column_count: int) -> RowBlocks:
        """Keep the first `unsketched_column_count` columns and sum the others, cyclically, into the remaining width.

        With randomly signed columns this is a CountSketch. Unlike dropping columns, it leaves X X^T unbiased.
        """
        return self.map_blocks(lambda block: _sketch_block(block, width, unsketched_column_count), width)

    def to_dense(self) -> Array:
        if self.slices[0] == slice(0, self.shape[0]):
            return self._read_block(0)
        dense = create_zeros(self.shape, self.like)
        for rows, block in zip(self.slices, self, strict=True):
            dense[rows] = block
        return self.shard.all_reduce_sum(dense)

    def sum_blocks(self, terms: Iterable[Array]) -> Array:
        """Sum one term for each block. The first term is the accumulator, which avoids the copies of `sum`."""
        terms = iter(terms)
        total = next(terms)
        for term in terms:
            total += term
        return self.shard.all_reduce_sum(total)

    def compute_gram(self, precision: str = "ieee") -> Array:
        """Return the smaller of X X^T and X^T X. `precision` is that of `use_float32_products`."""

        def multiply(left: Array) -> Array:
            with use_float32_products(left, precision):
                return left @ left.T

        return multiply(self.to_dense()) if self.is_wide else self.sum_blocks(multiply(block.T) for block in self)

    def decompose(self, choose_rank: Callable[[np.ndarray], int]) -> tuple[np.ndarray, Array]:
        """Return the first `choose_rank(eigenvalues)` eigenpairs of X^T X, at most its numerical rank."""
        xp = get_namespace(self.like)
        values, vectors = compute_eigenpairs(self.compute_gram())
        numerical_rank = np.count_nonzero(values > values[0] * xp.finfo(vectors.dtype).eps)
        values = values[: min(choose_rank(values), int(numerical_rank))]
        vectors = vectors[:, : len(values)]
        if not self.is_wide:
            return values, xp.asarray(vectors, copy=True)
        left = vectors / to_device_like(np.sqrt(values), vectors)
        return values, self.sum_blocks(block.T @ left[rows] for rows, block in zip(self.slices, self, strict=True))


def _sketch_block(block: Array, width: int, unsketched_column_count: int) -> Array:
    sketch = create_empty((len(block), width), block)

    def fill_rows(rows: slice) -> None:
        sketch[rows] = block[rows, :width]
        for columns in split_range(width, block.shape[1], width - unsketched_column_count):
            sketch[rows, columns.start - columns.stop :] += block[rows, columns]

    tile_rows = 2**20 // width if isinstance(block, np.ndarray) else len(block)
    list(map_slices(fill_rows, split_range(0, len(block), tile_rows), block))
    return sketch
