"""Factor operations, recorded once and replayed for each chunk of rows.

Recording fixes every view and buffer. A replay allocates nothing, which on a CPU saves
more time than the arithmetic takes, and costs one Python call per kernel.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .tree import ROW, estimate_product_cost

Axes: TypeAlias = tuple[int, ...]

# A kernel over fewer cells is dominated by its launch overhead.
SMALL_KERNEL_CELLS = 2048
# The overhead, in cells, of starting an elementwise kernel's loop over the rows.
LOOP_OVERHEAD_CELLS = 12
# From this size NumPy requests huge pages, which fill five times faster.
HUGE_PAGE_CELLS = 2**19


class Semiring(NamedTuple):
    """How factors are multiplied, and how an axis is eliminated."""

    times: Callable[..., Tensor]
    #: Of two tensors.
    plus: Callable[..., Tensor]
    #: Along an axis.
    total: Callable[..., Tensor]


SUM = Semiring(torch.mul, torch.add, torch.sum)
#: In log space, which is several times slower but cannot underflow.
LOG_SUM = Semiring(torch.add, torch.logaddexp, torch.logsumexp)
LOG_MAX = Semiring(torch.add, torch.maximum, torch.amax)


class Factor(NamedTuple):
    """A contiguous tensor whose axes are variables, and perhaps `ROW`, last."""

    values: Tensor
    axes: Axes


class Tape:
    """A recorded computation on factors.

    Parameters
    ----------
    sizes : sequence of int
        The length of each axis, `ROW` last.
    device : torch.device
    replayable : bool
        Whether to store the calls, which adds work for the garbage collector.
    """

    def __init__(
        self, sizes: Sequence[int], device: torch.device, replayable: bool
    ) -> None:
        self.sizes, self.device, self.replayable = sizes, device, replayable
        #: The total size of the buffers.
        self.n_cells = 0
        self._calls: list[Callable[[], object]] = []
        self._free_buffers: dict[int, list[Tensor]] = defaultdict(list)

    def record_call(
        self, kernel: Callable[..., object], *args: Any, **kwargs: Any
    ) -> None:
        """Call `kernel`, which writes its result in place, and store the call."""
        kernel(*args, **kwargs)
        if self.replayable:
            self._calls.append(partial(kernel, *args, **kwargs))

    def replay_calls(self) -> None:
        """Make the recorded calls again."""
        for call in self._calls:
            call()

    def count_cells(self, axes: Collection[int]) -> int:
        """Return the number of cells of a factor over `axes`."""
        return math.prod(map(self.sizes.__getitem__, axes))

    def allocate_factor(self, axes: Axes) -> Factor:
        """Return a buffer, reusing the last freed one, which is likely in the cache."""
        size = self.count_cells(axes)
        if buffers := self._free_buffers[size]:
            return Factor(buffers.pop(), axes)
        self.n_cells += size
        if size >= HUGE_PAGE_CELLS and self.device.type == "cpu":
            return Factor(torch.from_numpy(np.empty(size)), axes)
        return Factor(torch.empty(size, dtype=torch.float64, device=self.device), axes)

    def free_factor(self, factor: Factor) -> None:
        """Let later calls overwrite a buffer."""
        self._free_buffers[factor.values.numel()].append(factor.values)

    def get_strides(self, factor: Factor) -> dict[int, int]:
        """Return the stride of each axis of `factor`, in cells."""
        strides, stride = {}, 1
        for axis in reversed(factor.axes):
            strides[axis] = stride
            stride *= self.sizes[axis]
        return strides

    def view_factor(self, factor: Factor, axes: Axes) -> Tensor:
        """Return a view of `factor` along `axes`, broadcast over those it lacks."""
        strides = self.get_strides(factor)
        return factor.values.as_strided(
            [self.sizes[axis] for axis in axes], [strides.get(axis, 0) for axis in axes]
        )

    def contract_factors(
        self, x: Factor, y: Factor, keep: Collection[int], semiring: Semiring
    ) -> Factor:
        """Multiply two factors, and eliminate the shared axes that are not kept."""
        if (ROW in x.axes, x.values.numel()) > (ROW in y.axes, y.values.numel()):
            x, y = y, x
        # Following the larger operand's layout lets torch merge neighbouring axes.
        axes = (*(a for a in x.axes if a not in y.axes), *y.axes)
        kept = tuple(a for a in axes if a in keep)
        summed = tuple(a for a in axes if a not in keep)

        n_terms, n_cells = self.count_cells(summed), self.count_cells(kept)
        if semiring is SUM and summed:
            moved = x.values.numel() + y.values.numel() + n_cells
            shared = ROW in x.axes and ROW in kept and self.sizes[ROW] > 1
            cost = estimate_product_cost(moved, n_terms * n_cells, shared)
            loop_factor = 1 + LOOP_OVERHEAD_CELLS / self.sizes[ROW]
            if ROW in summed or cost + 4 * SMALL_KERNEL_CELLS < n_terms * (
                loop_factor * n_cells + SMALL_KERNEL_CELLS
            ):
                return self._contract_by_matmul(x, y, summed, kept)
        return self._contract_elementwise(x, y, summed, kept, semiring)

    def _contract_elementwise(
        self, x: Factor, y: Factor, summed: Axes, kept: Axes, semiring: Semiring
    ) -> Factor:
        """Contract by a loop over terms, several at a time if the result is small."""
        n_cells, larger = (
            self.count_cells(kept),
            max(x, y, key=lambda f: f.values.numel()),
        )
        looped, inner = summed, summed[:0]
        if n_cells < SMALL_KERNEL_CELLS and self.count_cells(summed) > 2:
            while (
                looped
                and n_cells * self.count_cells((looped[-1], *inner))
                <= larger.values.numel()
            ):
                looped, inner = looped[:-1], (looped[-1], *inner)
        result = self.allocate_factor(kept)
        out = self.view_factor(result, kept)
        xs, ys = self.view_factor(x, summed + kept), self.view_factor(y, summed + kept)
        for i, term in enumerate(product(*(range(self.sizes[a]) for a in looped))):
            operands = (xs[term], ys[term]) if term else (xs, ys)
            if i and semiring is SUM and not inner:
                self.record_call(out.addcmul_, *operands)
                continue
            part = self.allocate_factor(kept) if i else result
            if inner:
                terms = self.allocate_factor(larger.axes)._replace(axes=inner + kept)
                self.record_call(
                    semiring.times, *operands, out=self.view_factor(terms, terms.axes)
                )
                # With the summed axes first, this is torch's fast kind of reduction.
                stacked = terms.values.as_strided(
                    (self.count_cells(inner), n_cells), (n_cells, 1)
                )
                self.record_call(semiring.total, stacked, 0, out=part.values)
                self.free_factor(terms)
            else:
                self.record_call(
                    semiring.times,
                    *operands,
                    out=self.view_factor(part, kept) if i else out,
                )
            if i:
                self.record_call(
                    semiring.plus, result.values, part.values, out=result.values
                )
                self.free_factor(part)
        return result

    def _contract_by_matmul(
        self, x: Factor, y: Factor, summed: Axes, kept: Axes
    ) -> Factor:
        batch = tuple(a for a in kept if a in x.axes and a in y.axes)
        left = tuple(a for a in kept if a not in y.axes)
        right = tuple(a for a in kept if a not in x.axes)
        b, m, k, n = map(self.count_cells, (batch, left, summed, right))
        a = self._permute_axes(x, batch + left + summed)
        if ROW in summed:
            c = self._permute_axes(y, batch + right + summed)
            second = c.values.view(b, n, k).mT
        else:
            c = self._permute_axes(y, batch + summed + right)
            second = c.values.view(b, k, n)
        out = self.allocate_factor(batch + left + right)
        self.record_call(
            torch.bmm, a.values.view(b, m, k), second, out=out.values.view(b, m, n)
        )
        result = (
            self._permute_axes(out, kept)
            if ROW in batch and self.sizes[ROW] > 1
            else out
        )
        for copy, original in (a, x), (c, y), (out, result):
            if copy.values is not original.values:
                self.free_factor(copy)
        return result

    def _permute_axes(self, factor: Factor, axes: Axes) -> Factor:
        """Return the factor with its axes in this order in memory."""
        if [a for a in factor.axes if self.sizes[a] > 1] == [
            a for a in axes if self.sizes[a] > 1
        ]:
            return Factor(factor.values, axes)
        copy = self.allocate_factor(axes)
        self.record_call(
            self.view_factor(copy, axes).copy_, self.view_factor(factor, axes)
        )
        return copy
