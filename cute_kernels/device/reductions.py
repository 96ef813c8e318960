"""Shuffles, and reductions over a vector's lanes, a warp, a block and a cluster.

A value is a DSL number, a `Pair`, or a tuple or list of values. `op` combines two values and must be commutative.
The order of a reduction is fixed, so its result is the same in every run.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import AddressSpace, Boolean, Float32, Int32, Int64

from cute_kernels.device import ptx, words
from cute_kernels.device.functors import Pair, add

Op = Callable[[Any, Any], Any]

_WARP = 32
_INTEGERS = {8: cutlass.Int8, 16: cutlass.Int16, 32: Int32, 64: Int64}


def _to_words(value: Any) -> list[Int32]:
    if isinstance(value, tuple | list):
        return [word for item in value for word in _to_words(item)]
    if isinstance(value, Pair):
        return [value.word]
    if isinstance(value, cute.TensorSSA):
        return _to_words(_lanes(value))
    number = cutlass.as_numeric(value)
    integer = _INTEGERS[max(number.width, 8)]
    return words.encode([number if isinstance(number, Boolean) else number.bitcast(integer)], integer, 0)


def _from_words(source: Iterator[Int32], like: Any) -> Any:
    if isinstance(like, tuple | list):
        return type(like)(_from_words(source, item) for item in like)
    if isinstance(like, Pair):
        return Pair(next(source), like.dtype)
    if isinstance(like, cute.TensorSSA):
        registers = cute.make_rmem_tensor(like.shape, like.dtype)
        for lane, value in enumerate(_from_words(source, _lanes(like))):
            registers[lane] = value
        return registers.load()
    dtype = type(cutlass.as_numeric(like))
    if dtype is Boolean:
        return next(source) != 0
    bits = words.decode([next(source), next(source)], Int64, 1)[0] if dtype.width == 64 else next(source)
    return _INTEGERS[dtype.width](bits).bitcast(dtype)


def _check_power_of_two(name: str, value: Any, most: int) -> None:
    if not isinstance(value, int) or not 1 <= value <= most or value & (value - 1):
        raise ValueError(f"{name} is {value}; pass a compile-time power of two up to {most}")


def _shuffle(mode: str, value: Any, operand: Any, width: int) -> Any:
    _check_power_of_two("width", width, _WARP)
    control = (_WARP - width) << 8 | (0 if mode == "up" else _WARP - 1)
    text = f"shfl.sync.{mode}.b32 $0, $1, $2, {control}, 0xffffffff;"
    moved = [ptx.asm(text, [Int32], word, Int32(operand), ordered=True)[0] for word in _to_words(value)]
    return _from_words(iter(moved), value)


def shuffle(value: Any, lane: Any, width: int = _WARP) -> Any:
    """The value of `lane`, counted within this lane's group of `width`. All 32 lanes must call a shuffle."""
    return _shuffle("idx", value, lane, width)


def shuffle_xor(value: Any, mask: Any, width: int = _WARP) -> Any:
    return _shuffle("bfly", value, mask, width)


def shuffle_up(value: Any, delta: Any, width: int = _WARP) -> Any:
    """The value of the lane `delta` below, or this lane's own if its group has none."""
    return _shuffle("up", value, delta, width)


def shuffle_down(value: Any, delta: Any, width: int = _WARP) -> Any:
    return _shuffle("down", value, delta, width)


def _lanes(vector: Any) -> list[Any]:
    if isinstance(vector, Pair):
        return vector.floats()
    return list(vector) if isinstance(vector, Sequence) else [vector[i] for i in range(cute.size(vector.shape))]


def lane_reduce(vector: Any, op: Op) -> Any:
    """Over the values of a sequence, a `Pair`, a register tensor or a `TensorSSA`, as a tree."""
    values = _lanes(vector)
    half = len(values) // 2
    return op(lane_reduce(values[:half], op), lane_reduce(values[half:], op)) if half else values[0]


def lane_sum(vector: Any) -> Any:
    """The sum of a vector's lanes. Floats narrower than fp32 are added in fp32."""
    numbers = [cutlass.as_numeric(value) for value in _lanes(vector)]
    return lane_reduce([Float32(x) if isinstance(x, cutlass.Float) and x.width < 32 else x for x in numbers], add)


def warp_reduce(value: Any, op: Op = add, width: int = _WARP, stride: int = 1) -> Any:
    """Over each group of `width` neighbouring lanes, or those in it that are `stride` apart. All get the result."""
    _check_power_of_two("width", width, _WARP)
    _check_power_of_two("stride", stride, _WARP)
    while width > stride:
        width //= 2
        value = op(value, shuffle_xor(value, width))
    return value


class Board:
    """Shared memory with `slots` places for values like this one. Each board in a kernel has its own."""

    def __init__(self, like: Any, slots: int) -> None:
        self.like, self.slots, self.count = like, slots, len(_to_words(like))
        self.base = Int32(cute.arch.alloc_smem(Int32, self.count * slots).toint())

    def _addresses(self, slot: Any) -> list[Int32]:
        return [self.base + 4 * (slot + i * self.slots) for i in range(self.count)]

    def write(self, slot: Any, value: Any, wanted: Any) -> None:
        for address, word in zip(self._addresses(slot), _to_words(value), strict=True):
            words.store(address, 4, [word], wanted)

    def read(self, slot: Any, rank: Any = None) -> Any:
        """From this block's board, or from that of the block of `rank` in the cluster."""
        if rank is None:
            found = [ptx.load_shared(address, 1)[0] for address in self._addresses(slot)]
        else:
            peers = [ptx.peer_address(address, Int32(rank)) for address in self._addresses(slot)]
            found = [ptx.load_peer(address) for address in peers]
        return _from_words(iter(found), self.like)


def _gather(read: Callable[[Any], Any], count: int, op: Op, lanes: int) -> Any:
    """Reduces `read(0)` to `read(count - 1)` in every group of `lanes` lanes."""
    if count & (count - 1):
        return functools.reduce(op, [read(i) for i in range(count)])
    width = min(count, lanes)
    lane = cute.arch.thread_idx()[0] & (width - 1)
    return warp_reduce(lane_reduce([read(lane + start) for start in range(0, count, width)], op), op, width)


class Team:
    """`threads` neighbouring threads in each of `blocks` blocks of a cluster, which reduce together.

    Blocks are one-dimensional, with `block_threads` threads. All of them must call `reduce`, and then `finish`
    before they exit or run the same `reduce` again.
    """

    def __init__(self, threads: int, block_threads: int | None = None, blocks: int = 1) -> None:
        self.threads, self.block_threads, self.blocks = threads, block_threads or threads, blocks
        if not isinstance(threads, int) or (threads % _WARP and _WARP % threads):
            raise ValueError(f"threads is {threads}; pass a compile-time multiple of {_WARP}")
        self.peers_reading = False

    def reduce(self, value: Any, op: Op) -> Any:
        value = warp_reduce(value, op, min(self.threads, _WARP))
        if self.threads <= _WARP and self.blocks == 1:
            return value
        lanes = min(self.threads, _WARP)  # that hold one value now
        thread, warps = cute.arch.thread_idx()[0], self.threads // lanes
        board, place = Board(value, self.block_threads // lanes), thread >> lanes.bit_length() - 1
        board.write(place, value, (thread & lanes - 1) == 0)
        first = place // warps * warps if self.block_threads > self.threads else 0
        if self.blocks == 1:
            cute.arch.sync_threads()
            return _gather(lambda i: board.read(first + i), warps, op, lanes)
        self.finish()
        ptx.publish_shared_to_cluster()
        total = _gather(lambda i: board.read(first + i % warps, i // warps), warps * self.blocks, op, lanes)
        cute.arch.cluster_arrive_relaxed()
        self.peers_reading = True
        return total

    def finish(self) -> None:
        """A block's shared memory must outlive the other blocks' reads of it."""
        if self.peers_reading:
            cute.arch.cluster_wait()
        self.peers_reading = False


def block_reduce(value: Any, op: Op, threads: int) -> Any:
    """Over all `threads` threads of a one-dimensional block. All get the result, and may call this in a loop."""
    total = Team(threads).reduce(value, op)
    cute.arch.sync_threads()
    return total


def cluster_reduce(value: Any, op: Op, threads: int, blocks: int) -> Any:
    """Like `block_reduce`, over all `blocks` blocks of a cluster. Needs sm_90."""
    if blocks == 1:
        return block_reduce(value, op, threads)
    team = Team(threads, blocks=blocks)
    total = team.reduce(value, op)
    team.finish()
    return total


def atomic_max(pointer: cute.Pointer, value: Any) -> None:
    """`*pointer = maximum(*pointer, value)` on a float in global or shared memory. A NaN stays or wins."""
    if pointer.dtype is not Float32:
        raise TypeError(f"pointer is to {pointer.dtype}; pass one to Float32")
    space, kind = ("shared", Int32) if pointer.memspace == AddressSpace.smem else ("global", Int64)
    value = Float32(value)
    bits = Int32(cutlass.select_(value == value, value.bitcast(Int32), Int32(0x7FFFFFFF)))
    # As integers, floats from +0 up rise with their signed value, and those below fall with their unsigned one.
    text = (
        f"{{ .reg .pred p; setp.ge.s32 p, $1, 0; @p red.{space}.max.s32 [$0], $1; @!p red.{space}.min.u32 [$0], $1; }}"
    )
    ptx.asm(text, [], kind(pointer.toint()), bits, ordered=True)
