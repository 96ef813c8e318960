"""TMA loads whose height is chosen at run time. A CuTe atom's box is part of its type."""

from dataclasses import dataclass
from typing import Any, Self

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64
from cutlass.experimental.cuda import TensorMap, TensorMapL2Promotion, TensorMapSwizzle, create_tensor_map_tiled

from cute_kernels.device import ptx
from cute_kernels.runtime.views import VECTOR_BYTES


@dataclass(frozen=True)
class Box:
    """A tensor map that can be passed to a kernel inside a tuple."""

    tensor_map: Any

    @staticmethod
    def of(tensor: cute.Tensor, lines: Int32, run: int) -> "Box":
        """On the host, for a tensor (lines, k, batch) that is contiguous along k. The swizzle spans a run."""
        item_bytes = tensor.element_type.width // 8
        made = create_tensor_map_tiled(
            tensor.iterator.toint(),
            tensor.element_type,
            [Int64(tensor.shape[mode]) for mode in (1, 0, 2)],
            [Int64(tensor.stride[mode]) // (VECTOR_BYTES // item_bytes) for mode in (0, 2)],
            [run, lines, 1],
            swizzle=TensorMapSwizzle[f"s{run * item_bytes}b"],
            l2_promotion=TensorMapL2Promotion.l2_128b,
        )
        return Box(made.value)

    def address(self) -> Int64:
        return Int64(TensorMap(self.tensor_map).get_ptr().toint())

    def __extract_mlir_values__(self) -> list[Any]:
        return [self.tensor_map]

    def __new_from_mlir_values__(self, values: list[Any]) -> Self:
        return type(self)(*values)

    def __extract_mlir_attributes__(self) -> list[Any]:
        return cutlass.grid_constant.__extract_mlir_attributes__()


def prefetch_box(box: Int64) -> None:
    ptx.asm("prefetch.tensormap [$0];", [], box, ordered=True)


def load_box(box: Int64, target: Int32, barrier: Int32, origin: tuple, mask: Int32 | None, policy: int | None) -> None:
    """By a whole warp, from the element (line, k, batch) on. `mask` has the ranks of the blocks that receive it."""
    name = "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
    name += ".multicast::cluster" * (mask is not None) + ".L2::cache_hint" * (policy is not None)
    operands = "[$0], [$1, {$4, $3, $5}], [$2]" + ", ranks" * (mask is not None) + ", $7" * (policy is not None)
    text = f"{{ .reg .b16 ranks; cvt.u16.u32 ranks, $6; {name} {operands}; }}"
    values = target, box, barrier, *origin, 0 if mask is None else mask, Int64(policy or 0)
    with cute.arch.elect_one():
        ptx.asm(text, [], *values, ordered=True)
