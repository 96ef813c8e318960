"""Launches in which each thread has its own few elements of a tensor."""

from typing import Any

import cuda.bindings.driver as cuda
import cutlass.cute as cute
from cutlass import AddressSpace, Int32, Int64

_THREADS = 128


def blocks_over(shape: tuple[Any, ...]) -> Int32:
    """With one thread for each coordinate of `shape`."""
    threads = Int64(1)
    for extent in shape:
        threads *= extent
    return Int32((threads + (_THREADS - 1)) // _THREADS)


def launch_blocks(kernel: Any, blocks: Int32, dependent_launch: bool, stream: cuda.CUstream, **options: Any) -> None:
    kernel.launch(grid=(blocks, 1, 1), block=(_THREADS, 1, 1), use_pdl=dependent_launch, stream=stream, **options)


def thread_coord(*shape: Any, first_block: Any = 0) -> list[Int32]:
    """This thread's coordinate in `shape`, first mode fastest. The last entry may exceed its extent."""
    index = Int64(cute.arch.block_idx()[0] - first_block) * _THREADS + cute.arch.thread_idx()[0]
    coord = []
    for extent in shape[:-1]:
        coord.append(Int32(index % extent))
        index //= extent
    return [*coord, Int32(index)]


def run_at(tensor: cute.Tensor, coord: tuple[Any, ...], length: int, dtype: Any = None) -> cute.Tensor:
    """`length` neighbouring elements, or words of `dtype`, from an address that is aligned to their size."""
    dtype = dtype or tensor.element_type
    address = (tensor.iterator + cute.crd2idx(coord, tensor.layout)).toint()
    pointer = cute.make_ptr(dtype, address, AddressSpace.gmem, assumed_align=length * dtype.width // 8)
    return cute.make_tensor(pointer, length)
