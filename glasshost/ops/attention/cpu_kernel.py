"""FlashAttention's loops, for `cpu.llvm`. It needs llvmlite.

A row is one head's query. A tile of rows shares a KV head, and meets its keys a block at a time.
Blocks start at fixed positions and no sum mixes rows, so a row's bits do not depend on the others.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from glasshost.cpu.notation import Array, Chunk, Index, Number, Variable, Writer

# The keys of a block, and the vectors of each row's sums that a product keeps in registers.
_KEYS, _VECTORS = 128, 2
# So many keys ahead, values are on their way from memory.
_PREFETCHED = 16
_LOWEST = float(np.finfo(np.float32).min)

_Range = tuple[Index, Index]


class _Operands(NamedTuple):
    # [request or page, token, head, element]
    q: Array
    k: Array
    v: Array
    out: Array
    # For each tile: its request, its first token, its queries, their position, and the keys.
    tiles: Array
    sinks: Array
    # Of the scores, and of the values.
    scales: Array
    # How many keys a query sees before its own, and after it.
    reach: Array
    # It gets a NaN if any result is not finite.
    doubt: Array
    # The block table of a paged op, and the mask of another, if it has one.
    extra: Array | None = None


def attend(w: Writer, item: Number, *arrays: Array, **sizes: int) -> None:
    """An item is a tile and a KV head."""
    tile = _Tile(w, item, _Operands(*arrays), **sizes)
    tile.load_queries()
    first, end = tile.seen
    for start in w.span((first & -_KEYS).where(first < end, end), end, _KEYS):
        length = (end - start).at_most(_KEYS)
        tile.load_keys(start, length)
        for top in w.span(0, tile.rows, tile.together):
            low, high = (x - start for x in tile.seen_by(top, top + (tile.together - 1)))
            low, high = low.at_least(0), high.at_most(length)
            with w.when(low < high):
                tile.add_block(top, start, low, high)
    tile.store_results()


class _Tile:
    def __init__(
        self,
        w: Writer,
        item: Number,
        x: _Operands,
        *,
        size: int,
        group: int,
        page_size: int,
        tile_rows: int,
        together: int,
    ) -> None:
        self.w, self.x = w, x
        self.size, self.group, self.page_size = size, group, page_size
        self.kv_head, own = item % x.k.shape[2], x.tiles[item // x.k.shape[2]]
        self.request, self.token, queries, self.position, self.kv_len = (own[i] for i in range(5))
        self.rows = queries * self.group
        self.seen = self.seen_by(w.constant(0), self.rows - 1)

        # A product takes so many rows and columns at a time, in half of the registers.
        self.together, self.step = min(together, w.lanes // 2), _VECTORS * w.lanes
        self.width = size + -size % self.step
        self.q, self.sums = w.scratch(tile_rows, size), w.scratch(tile_rows, self.width)
        self.maxima, self.totals = w.scratch(tile_rows), w.scratch(tile_rows)
        self.keys, self.values = w.scratch(size, _KEYS), w.scratch(_KEYS, self.width)
        self.scores = w.scratch(self.together, _KEYS)

    def seen_by(self, top: Number, bottom: Number) -> tuple[Number, Number]:
        """The range of keys that any of those rows sees."""
        first, last = (self._place(x)[0] - self.token + self.position for x in (top, bottom))
        end = last + self.x.reach[1] + 1
        return (first - self.x.reach[0]).at_least(0), end.at_most(self.kv_len)

    def load_queries(self) -> None:
        w = self.w
        for row in w.span(0, (self.rows + (self.together - 1)) & -self.together):
            token, head = self._place(row)
            for j in self._head():
                self.q[row][j] = self.x.q[self.request][token][head][j]
            for j in w.chunks(0, self.width):
                self.sums[row][j] = w.zeros()
            # A sink is a first score with no value. The maximum is finite, so hidden keys weigh 0.
            self.maxima[row] = self.x.sinks[head].at_least(_LOWEST)
            self.totals[row] = (self.x.sinks[head] - self.maxima[row]).exp()

    def load_keys(self, start: Number, length: Number) -> None:
        """And their values. It fills a product's padding too, where a subnormal would be slow."""
        w, k, v = self.w, self.x.k, self.x.v
        for key in w.span(start, start + length):
            values = self.values[key - start]
            for j in w.chunks(self.size, self.width):
                values[j] = w.zeros()
            for j in self._head():
                values[j] = self._stored(v, key)[j]
                self._stored(v, key + _PREFETCHED).prefetch(j)
                self._stored(k, key).prefetch(j)
        for j in w.chunks(0, (length + (self.step - 1)) & -self.step):
            some = [self._stored(k, start + j + i) for i in range(w.lanes)]
            for first in self._head():
                for i, column in enumerate(w.transposed([x[first] for x in some])):
                    self.keys[first + i][j] = column

    def add_block(self, top: Number, start: Number, low: Number, high: Number) -> None:
        """For the rows from `top`, and the block's keys from `low` to `high`."""
        w, scale, sums = self.w, self.x.scales[0], self.sums.from_row(top)
        q, whole = self.q.from_row(top), (0, self.size)
        for i, j, x in self._product(q, self.keys, whole, (low, high)):
            # An infinite score becomes NaN, so that only a hidden key's is -Inf.
            scaled = x * scale
            self.scores[i][j] = scaled + scaled * 0.0
        for row in w.span(top, top + self.together):
            self._weigh(self.scores[row - top], row, start, low, high)
        for i, j, x in self._product(self.scores, self.values, (low, high), whole, sums):
            sums[i][j] = x

    def store_results(self) -> None:
        w, zeros, scale = self.w, self.w.zeros(), self.x.scales[1]
        for row in w.span(0, self.rows):
            (token, head), total = self._place(row), self.totals[row]
            factor = (w.constant(1.0) / total).where(~(total <= 0.0), 0.0)
            for j in self._head():
                self.x.out[self.request][token][head][j] = x = self.sums[row][j] * factor * scale
                zeros.set(zeros + x * 0.0)
        with w.when(~(zeros.sum() <= 0.0)):
            self.x.doubt[0] = w.constant(math.nan)

    def _head(self) -> Iterator[Chunk]:
        """The last chunk may overlap the one before it, so that none reaches past a head."""
        w = self.w
        return (Chunk(w, j.at_most(self.size - w.lanes).value) for j in w.chunks(0, self.size))

    def _place(self, row: Number) -> tuple[Number, Number]:
        """Its token and its head. A row past the end repeats the last."""
        row = row.at_most(self.rows - 1)
        return self.token + row // self.group, self.kv_head * self.group + row % self.group

    def _stored(self, cache: Array, key: Number) -> Any:
        """A key that no row sees may be on no page, so the nearest that is seen stands for it."""
        page, slot = self.request, key.at_least(self.seen[0]).at_most(self.seen[1] - 1)
        if self.page_size and self.x.extra:
            page, slot = self.x.extra[self.request][slot // self.page_size], slot % self.page_size
        return cache[page][slot][self.kv_head]

    def _product(
        self, a: Array, b: Array, depth: _Range, columns: _Range, addend: Array | None = None
    ) -> Iterator[tuple[int, Chunk, Number]]:
        """Each vector of `addend + a @ b`, with its row and its column."""
        w, step = self.w, self.step
        for left in w.span(columns[0] & -step, columns[1], step):
            chunks = [w.chunk_with(left + j) for j in range(0, step, w.lanes)]
            sums = [
                (i, j, Variable(addend[i][j]) if addend else w.zeros())
                for i in range(self.together)
                for j in chunks
            ]
            for k in w.span(*depth):
                for i, j, x in sums:
                    x.set(x + a[i][k] * b[k][j])
            yield from sums

    def _weigh(self, scores: Array, row: Number, start: Number, low: Number, high: Number) -> None:
        """Turns a row's scores into weights, and rescales its earlier sums to the new maximum."""
        w, before = self.w, self.maxima[row]
        if self.x.extra and not self.page_size:
            token, head = self._place(row)
            for j in w.span(low, high):
                entry = self.x.extra[self.request][head][token][start + j]
                is_boolean = self.x.extra.dtype == "bool"
                scores[j] += w.constant(0.0).where(entry, -math.inf) if is_boolean else entry
        first, end = (x - start for x in self.seen_by(row, row))
        maxima, total = Variable(w.zeros() + before), w.zeros()
        for j in w.chunks(low, high):
            scores[j] = x = scores[j].where(j.from_column(first) & ~j.from_column(end), -math.inf)
            maxima.set(x.at_least(maxima))
        self.maxima[row] = maximum = maxima.max()
        for j in w.chunks(low, high):
            scores[j] = x = (scores[j] - maximum).exp()
            total.set(total + x)
        factor = (before - maximum).exp()
        self.totals[row] = self.totals[row] * factor + total.sum()
        for j in w.chunks(0, self.size):
            self.sums[row][j] *= factor
