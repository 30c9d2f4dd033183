"""The concept probabilities q of eq. 6, computed on demand and never stored whole."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from conceptfilter.defaults import TEMPERATURE, Scale
from conceptfilter.errors import InputError
from conceptfilter.runtime.shards import Shard
from conceptfilter.spectral.arrays import (
    Array,
    create_empty,
    create_zeros,
    get_block_bytes,
    get_namespace,
    limit_to_one_blas_thread,
    map_slices,
    split_range,
    to_device_like,
    to_float64,
    to_host,
)
from conceptfilter.spectral.blocks import RowBlocks
from conceptfilter.spectral.cosines import CosineSimilarities
from conceptfilter.spectral.scale import LIMITS, check_for_label_columns, detect_scale

_SAMPLE_VALUES = 2**17
_TASK_ROWS = 256
_TILE_VALUES = 2**20  # numpy makes one pass for each operation, so it works on tiles that fit in the CPU cache
_RESIDENT_BLOCKS = 4  # a matrix of up to this many blocks is kept in memory between passes

type RowReader = Callable[[slice | np.ndarray], Array]


class Softmax:
    """The softmax of each row, with the mean and variance of each column computed in one pass.

    Only `rows` and `columns` of `similarities` are used, and all other indices here are relative to them.
    `weights` has a positive weight for each of `rows`, with a mean of 1, or is None if they are equal.
    """

    def __init__(
        self,
        similarities: Any,
        scale: Scale,
        temperature: float,
        rows: np.ndarray,
        weights: np.ndarray | None,
        columns: np.ndarray,
        describe_column: Callable[[int], str],
        shard: Shard,
        use_float64: bool,
    ) -> None:
        self.shape = (len(rows), len(columns))
        self._shard, self._local_rows = shard, shard.get_contiguous_slice(len(rows))
        self._similarities, self._rows, self._columns = similarities, rows, columns
        self._temperature = temperature
        self._is_computed = isinstance(similarities, CosineSimilarities)
        first_row = similarities[:1]
        self._xp = xp = get_namespace(first_row)
        self._is_floating = xp.isdtype(first_row.dtype, "real floating")
        self._like = xp.empty(0, dtype=xp.float64 if use_float64 else xp.float32, device=first_row.device)
        self._row_minima, self._row_maxima = xp.zeros((2, len(rows), 1), dtype=xp.float64, device=first_row.device)
        self._inverse_row_sums = create_zeros((len(rows), 1), self._like)
        self._is_weighted = weights is not None
        self._weights = to_device_like(np.ones(len(rows)) if weights is None else weights, self._like)

        sample_size = min(len(rows), max(_SAMPLE_VALUES // len(columns), 16))
        sample_rows = np.linspace(0, len(rows) - 1, sample_size).astype(int)
        read = self._create_reader(columns)
        sample = read(sample_rows)
        self._is_scale_detected = scale == "auto"
        self.scale = scale
        if self._is_scale_detected:
            self.scale = detect_scale(
                to_float64(sample), lambda index: f"row {rows[sample_rows[index]]}", describe_column
            )
        elif not self._is_computed:
            check_for_label_columns(to_float64(sample), describe_column)
        if self.scale != "cosines" and temperature != TEMPERATURE:
            raise InputError(f"temperature={temperature} applies to cosines only, and the matrix holds {self.scale}")
        # Use one BLAS thread: idle BLAS workers busy-wait and would compete with the thread pool in `_compute_moments`.
        with limit_to_one_blas_thread():
            mean_shift = xp.mean(self._normalise(sample, sample_rows, create_empty(sample.shape, self._like)), axis=0)
        self.mean, self.variances = self._compute_moments(read, mean_shift)

    def centre_columns(self, columns: np.ndarray, signs: np.ndarray | None = None) -> RowBlocks:
        """Return X, the `columns` of (q - mean) / sqrt(N - 1) times `signs`, so that X^T X is their covariance."""
        read = self._create_reader(self._columns[columns])
        like = self._like
        shape = (self.shape[0], len(columns))
        mean = to_device_like(self.mean[columns], like)
        factors = to_device_like((np.ones(len(columns)) if signs is None else signs) / np.sqrt(shape[0] - 1), like)

        def read_block(rows: slice) -> Array:
            block = create_empty((rows.stop - rows.start, len(columns)), like)

            def fill_rows(task: slice) -> None:
                for tile_rows, tile in self._read_tiles(read, task, len(columns)):
                    q = block[tile_rows.start - rows.start : tile_rows.stop - rows.start]
                    self._exponentiate(tile, self._row_maxima[tile_rows], out=q)
                    q *= self._inverse_row_sums[tile_rows]
                    q -= mean
                    q *= factors
                    if self._is_weighted:
                        q *= self._weights[tile_rows, None] ** 0.5

            list(map_slices(fill_rows, self._split_into_tasks(rows, len(columns)), block))
            return block

        row_bytes, block_bytes = len(columns) * like.itemsize, get_block_bytes(like)
        input_bytes = 0 if self._is_computed or isinstance(self._similarities, np.memmap) else self._similarities.nbytes
        is_resident = shape[0] * row_bytes <= max(_RESIDENT_BLOCKS * block_bytes, input_bytes)
        block_rows = shape[0] if is_resident else block_bytes // row_bytes
        slices = split_range(self._local_rows.start, self._local_rows.stop, block_rows)
        return RowBlocks(lambda index: read_block(slices[index]), slices, shape, self._shard, like)

    def _compute_moments(self, read: RowReader, mean_shift: Array) -> tuple[np.ndarray, np.ndarray]:
        """Sum deviations from `mean_shift`, an estimate of the mean: raw squares would suffer from cancellation."""
        xp, (row_count, column_count) = self._xp, self.shape

        def sum_deviations(task: slice) -> Array:
            sums = create_zeros((2, column_count), mean_shift)
            # One buffer serves all tiles: page faults on new ones would cost as much as the exponentials.
            tile_row_count = min(self._get_tile_row_count(column_count), task.stop - task.start)
            buffer = create_empty((tile_row_count, column_count), mean_shift)
            for rows, tile in self._read_tiles(read, task, column_count):
                deviations = self._normalise(tile, rows, out=buffer[: len(tile)])
                deviations -= mean_shift
                sums[0] += self._weights[rows] @ deviations
                deviations *= deviations
                sums[1] += self._weights[rows] @ deviations
            return xp.astype(sums, xp.float64)

        tasks = self._split_into_tasks(self._local_rows, column_count)
        local_sums = sum(map_slices(np.errstate(all="ignore")(sum_deviations), tasks, mean_shift))
        self._validate_rows(read)
        first, second = to_host(self._shard.all_reduce_sum(local_sums))
        mean = to_host(mean_shift) + first / row_count
        variances = (second - first**2 / row_count).clip(min=0) / (row_count - 1)
        if variances.sum() <= 1e-9 * (mean @ mean):
            raise InputError("the similarities have no variance: every image gives the concepts the same probabilities")
        return mean, variances

    @np.errstate(all="ignore")  # `_validate_rows` reports invalid values, once the device has finished the pass
    def _normalise(self, tile: Array, rows: slice | np.ndarray, out: Array) -> Array:
        """Return the softmax of whole rows, and record the row statistics that recompute any column of it."""
        xp = self._xp
        tile = tile if tile.itemsize == 8 else xp.astype(tile, self._like.dtype, copy=False)
        maxima = xp.max(tile, axis=1, keepdims=True)
        if not self._is_computed:
            self._row_minima[rows] = xp.astype(xp.min(tile, axis=1, keepdims=True), xp.float64)
        q = self._exponentiate(tile, maxima, out)
        inverse_sums = 1 / (q @ xp.ones(q.shape[1], dtype=q.dtype, device=q.device))[:, None]  # BLAS sums fastest
        self._row_maxima[rows] = xp.astype(maxima, xp.float64)
        self._inverse_row_sums[rows] = inverse_sums
        q *= inverse_sums
        return q

    def _exponentiate(self, tile: Array, row_maxima: Array, out: Array) -> Array:
        """Fill `out` with values proportional to q. From float64 logits, the maximum is subtracted before rounding."""
        xp = self._xp
        if self.scale == "probabilities":
            out[...] = tile
            return out
        xp.subtract(tile, row_maxima if tile.itemsize == 8 else xp.astype(row_maxima, out.dtype), out=out)
        if self.scale == "cosines":
            out *= 1 / self._temperature
        return xp.exp(out, out=out)

    @np.errstate(divide="ignore")
    def _validate_rows(self, read: RowReader) -> None:
        minima, maxima = to_host(self._row_minima)[:, 0], to_host(self._row_maxima)[:, 0]
        if len(invalid_rows := np.flatnonzero(~(np.isfinite(minima) & np.isfinite(maxima)))):
            column = np.isfinite(to_float64(read(invalid_rows[:1]))).argmin()
            raise InputError(
                f"the similarities contain NaN or infinity at row {self._rows[invalid_rows[0]]}, "
                f"column {self._columns[column]} (counted from 0)"
            )
        lower_limit, upper_limit = LIMITS[self.scale]
        if minima.min() < lower_limit or maxima.max() > upper_limit:
            source = "most rows look like" if self._is_scale_detected else "scale was given as"
            row = self._rows[((minima < lower_limit) | (maxima > upper_limit)).argmax()]
            raise InputError(
                f"{source} {self.scale}, but row {row} does not: values range from "
                f"{minima[self._local_rows].min():.3g} to {maxima[self._local_rows].max():.3g}; "
                "if they are logits, set scale='logits'"
            )
        if self._is_scale_detected and self.scale == "probabilities":
            sums = 1 / to_host(self._inverse_row_sums)[self._local_rows]
            if sums.max() > LIMITS["cosines"][1] >= np.median(sums):
                raise InputError(
                    f"most rows look like probabilities, but one sums to {sums.max():.3g}, like sigmoid scores; pass "
                    "cosine similarities, or set scale='probabilities' to normalise each row"
                )
        if len(zero_rows := np.flatnonzero(np.isinf(to_host(self._inverse_row_sums)))):
            raise InputError(f"row {self._rows[zero_rows[0]]} of the probabilities is all zeros")

    def _create_reader(self, columns: np.ndarray) -> RowReader:
        """Return a function from rows to their similarities with `columns`, with as few copies as possible."""
        matrix, column_indices = self._similarities, []
        if not np.array_equal(columns, np.arange(matrix.shape[1])):
            if self._is_computed:
                matrix = matrix.take_columns(columns)
            else:
                # Read memory in ascending order, then permute the columns within the CPU cache.
                column_indices = [to_device_like(part, self._like) for part in np.unique(columns, return_inverse=True)]
        has_all_rows = np.array_equal(self._rows, np.arange(len(matrix)))
        row_indices = None if has_all_rows else to_device_like(self._rows, self._like)

        def read(rows: slice | np.ndarray) -> Array:
            values = matrix[rows if row_indices is None else row_indices[rows]]
            for indices in column_indices:
                values = self._xp.take(values, indices, axis=1)
            return values if self._is_floating else self._xp.astype(values, self._xp.float64)

        return read

    def _get_tile_row_count(self, width: int) -> int:
        if self._xp is np:
            return min(_TILE_VALUES // width + 1, _TASK_ROWS)
        return max(get_block_bytes(self._like) // (width * self._like.itemsize), 1)

    def _split_into_tasks(self, rows: slice, width: int) -> list[slice]:
        thread_rows = min(_TASK_ROWS, (rows.stop - rows.start + 1) // 2)
        return split_range(rows.start, rows.stop, thread_rows if self._xp is np else self._get_tile_row_count(width))

    def _read_tiles(self, read: RowReader, task: slice, width: int) -> Iterator[tuple[slice, Array]]:
        tiles = split_range(task.start, task.stop, self._get_tile_row_count(width))
        if not self._is_computed:
            return ((rows, read(rows)) for rows in tiles)
        product = read(task)  # a matrix product needs more rows than one tile to run at full speed
        return ((rows, product[rows.start - task.start : rows.stop - task.start]) for rows in tiles)
