"""Two-dimensional tiles in shared memory, laid out so that TMA, cp.async, ldmatrix and wgmma all agree on them."""

from dataclasses import dataclass, replace
from typing import Any, Self

import cutlass.cute as cute
from cutlass import AddressSpace, Int32, Uint8

from cute_kernels.device import ptx
from cute_kernels.device.handle import Handle

Coord = tuple[Any, Any]

_SWIZZLE_PERIOD = 1024  # bytes


class SharedMemory:
    """Hands out a block's dynamic shared memory in order."""

    def __init__(self, capacity: int) -> None:
        # Through a shuffle, or the compiler derives the address from a slow special register at every use.
        address = cute.arch.shuffle_sync(Int32(cute.arch.get_dyn_smem(Uint8, _SWIZZLE_PERIOD).toint()), 0)
        self.base = cute.make_ptr(Uint8, address, AddressSpace.smem, assumed_align=_SWIZZLE_PERIOD)
        self.capacity = capacity
        self.used = 0

    def take(self, size: int, align: int) -> cute.Pointer:
        start = -(-self.used // align) * align
        self.used = start + size
        assert self.used <= self.capacity, f"{self.used} bytes of shared memory needed, {self.capacity} planned"
        return self.base + start


@dataclass(frozen=True)
class SharedTile(Handle):
    """`stages` copies of a tile whose `contiguous` mode is cut into runs of `run` elements.

    Swizzled, the runs of all rows are stored together and their 16-byte pieces are XORed with the row.
    Otherwise the tile is compact, and the runs only keep a TMA box within its limit of 256 elements a side.
    """

    dtype: Any
    shape: tuple[int, int]
    contiguous: int
    run: int
    swizzled: bool
    stages: int = 1
    base: Any = None
    bits: int | None = None  # of the swizzle, where not those that span a run

    @staticmethod
    def for_mma(
        dtype: Any, shape: tuple[int, int], contiguous: int, stages: int = 1, bits: int | None = None
    ) -> "SharedTile":
        """By default with the widest swizzle that divides the tile, so that `ldmatrix` has no bank conflicts."""
        run_bits = next(run for run in (1024, 512, 256) if shape[contiguous] * dtype.width % run == 0)
        return SharedTile(
            dtype, shape, contiguous, run_bits // dtype.width, shape[1 - contiguous] > 1, stages, bits=bits
        )

    @property
    def item_bytes(self) -> int:
        return self.dtype.width // 8

    @property
    def bytes(self) -> int:
        return self.shape[0] * self.shape[1] * self.item_bytes

    @property
    def align(self) -> int:
        return max(8 * self.run * self.item_bytes, 128 << self.swizzle_bits) if self.swizzled else 128

    @property
    def stage_bytes(self) -> int:
        return -(-self.bytes // self.align) * self.align

    def allocate(self, memory: SharedMemory) -> Self:
        return replace(self, base=memory.take(self.stages * self.stage_bytes, self.align))

    @property
    def swizzle_bits(self) -> int:
        if not self.swizzled:
            return 0
        return (self.run * self.item_bytes // 16).bit_length() - 1 if self.bits is None else self.bits

    def modes(self) -> tuple[tuple[Any, Any], tuple[Any, Any]]:
        """The shape and stride of one stage before the swizzle."""
        length, rows = self.shape[self.contiguous], self.shape[1 - self.contiguous]
        shape = ((self.run, length // self.run), rows)
        stride = ((1, self.run * rows), self.run) if self.swizzled else ((1, self.run), length)
        return (shape[::-1], stride[::-1]) if self.contiguous else (shape, stride)

    def layout(self) -> cute.Layout:
        shape, stride = self.modes()
        return cute.make_layout(shape, stride=stride)

    def swizzle(self) -> cute.Swizzle:
        """On byte addresses."""
        return cute.make_swizzle(self.swizzle_bits, 4, 3)

    def tensor(self) -> cute.Tensor:
        """(rows, columns, stages)"""
        shape, stride = self.modes()
        layout = cute.make_layout((*shape, self.stages), stride=(*stride, self.stage_bytes // self.item_bytes))
        return cute.make_tensor(cute.recast_ptr(self.base, self.swizzle(), self.dtype), layout)

    def address(self, stage: Any, origin: Coord, offset: tuple[int, ...] = (0, 0)) -> Int32:
        """Of the element at `origin + offset`, a sum that must not carry from one run into the next.

        Whatever the swizzle leaves alone of the compile-time `offset` ends up in the instruction's
        immediate field, so unrolled accesses share a few address registers.
        """
        layout = self.layout()
        fixed = cute.crd2idx(offset, layout) * self.item_bytes
        near = fixed % self.align if self.swizzled else 0
        place = Int32(cute.crd2idx(origin, layout)) * self.item_bytes + near
        place ^= (place >> 3) & (((1 << self.swizzle_bits) - 1) << 4)
        return place + (Int32(self.base.toint()) + stage * self.stage_bytes) + (fixed - near)

    def _matrix_row(self, origin: Coord, steps: tuple[Coord, Coord]) -> Coord:
        """Where this lane's row of four 8-row matrices starts; `steps` lead to the second and the third."""
        lane = cute.arch.lane_idx()
        row = [origin[mode] + (lane >> 3 & 1) * steps[0][mode] + (lane >> 4) * steps[1][mode] for mode in (0, 1)]
        if self.shape[1 - self.contiguous] > 1:  # a lone row stands for all eight
            row[1 - self.contiguous] += lane & 7
        return row[0], row[1]

    def load_matrices(
        self, stage: Any, origin: Coord, offset: Coord, steps: tuple[Coord, Coord], count: int = 4
    ) -> list[Int32]:
        address = self.address(stage, self._matrix_row(origin, steps), offset)
        return ptx.load_matrices(address, self.contiguous == 0, count)

    def store_matrices(self, origin: Coord, offset: Coord, steps: tuple[Coord, Coord], words: list[Int32]) -> None:
        ptx.store_matrices(self.address(0, self._matrix_row(origin, steps), offset), words, self.contiguous == 0)
