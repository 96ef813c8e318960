"""The fused epilogue: bias, activation, residual and rounding, for every kernel."""

from collections.abc import Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from cute_kernels.device import ptx
from cute_kernels.device.functors import ACTIVATIONS
from cute_kernels.device.handle import Handle
from cute_kernels.device.operators import call_functor
from cute_kernels.gemm.kernels.feed import contiguous_mode
from cute_kernels.gemm.kernels.flat import run_at
from cute_kernels.gemm.spec import Functor

Coord3 = tuple[Int32, Int32, Int32]


def finish(functor: Functor, value: Float32, bias: Float32 | None, residual: Float32 | None) -> Float32:
    if bias is not None:
        value += bias
    named = isinstance(functor.function, str)
    function: Any = ACTIVATIONS[str(functor.function)][functor.mode == "slope"] if named else functor.function
    if function is not None:
        value = Float32(function(value) if named else call_functor(function, value))
    if residual is not None:
        value = value + residual if functor.mode == "add" else value * residual
    return value


class Epilogue(Handle):
    """Finishes and stores `vector` neighbouring elements at a time. All tensors are (rows, columns, batch)."""

    def __init__(self, functor: Functor, out: cute.Tensor, bias: Any, residual: Any, vector: int = 1) -> None:
        self.functor, self.out, self.bias, self.residual, self.vector = functor, out, bias, residual, vector
        self.along = 0 if contiguous_mode(out) == 0 else 1

    def nearest(self, coord: Coord3) -> Coord3:
        last = [self.out.shape[mode] - (self.vector if mode == self.along else 1) for mode in (0, 1)]
        return cutlass.min(coord[0], last[0]), cutlass.min(coord[1], last[1]), coord[2]

    def prefetch(self, coord: Coord3) -> None:
        for tensor in (self.bias, self.residual):
            if tensor is not None:
                ptx.prefetch(run_at(tensor, self.nearest(coord), 1).iterator.toint())

    def fetch(self, coord: Coord3) -> tuple[list[Any], list[Any]]:
        """Bias and residual, apart from `store` so that their loads can start early. `coord` may lie outside."""
        row, column, batch = self.nearest(coord)
        bias: list[Any] = [None] * self.vector
        residual: list[Any] = [None] * self.vector
        if self.bias is not None:
            places = [(row, column + i, batch) if self.along else (row + i, column, batch) for i in range(self.vector)]
            bias = [Float32(self.bias[place]) for place in places]
        if self.residual is not None:
            values = run_at(self.residual, (row, column, batch), self.vector).load()
            residual = [Float32(values[i]) for i in range(self.vector)]
        return bias, residual

    @cute.jit
    def store(self, coord: Coord3, sums: Sequence[Float32], fetched: tuple[list[Any], list[Any]]) -> None:
        """Does nothing if `coord` lies outside."""
        results = cute.make_rmem_tensor(self.vector, Float32)
        for i in cutlass.range_constexpr(self.vector):
            results[i] = finish(self.functor, sums[i], fetched[0][i], fetched[1][i])
        if (coord[0] < self.out.shape[0]) & (coord[1] < self.out.shape[1]):
            run_at(self.out, coord, self.vector).store(results.load().to(self.out.element_type))
