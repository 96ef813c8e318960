"""fp32 as three bf16 limbs whose sum is exact, and the test of whether tensor cores may multiply them.

Limbs cannot stand for infinities, NaN or values near the ends of fp32's range. So the split also records each
operand's extreme exponents, and both the wgmma and the simt kernel are launched: one of them leaves at once.
"""

from typing import Any

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64

from cute_kernels.device import ptx, words
from cute_kernels.device.convert import pack_pair, unpack_pair
from cute_kernels.device.dependent import follow_previous_kernel
from cute_kernels.gemm.kernels.flat import blocks_over, launch_blocks, run_at, thread_coord
from cute_kernels.gemm.spec import LIMB_CHUNK, LIMBS, KernelSpec

_LINES, _VECTOR = 4, 4  # a thread's share
_SAFE_EXPONENT = 102  # up to here a value's last limb is a normal number, and 2**24 such values have a finite sum


def leave_unless_chosen(spec: KernelSpec, mRange: cute.Tensor) -> None:
    """`mRange` holds, for a and then for b, the largest exponent and the negative of the least, each plus 128."""
    cute.arch.griddepcontrol_wait()
    up_a, down_a, up_b, down_b = (mRange[i] - 128 for i in range(4))
    worst = up_a + up_b
    for exponent in (down_a + down_b, up_a, down_a, up_b, down_b):
        worst = cutlass.max(worst, exponent)
    ptx.exit_if(worst > _SAFE_EXPONENT if spec.limbs else worst <= _SAFE_EXPONENT)


def _threads(k_inner: bool, mSource: cute.Tensor) -> tuple[Any, ...]:
    batches, *sizes = mSource.shape
    sizes[k_inner] = cute.ceil_div(sizes[k_inner], LIMB_CHUNK) * LIMB_CHUNK
    return cute.ceil_div(sizes[1], _VECTOR), cute.ceil_div(sizes[0], _LINES), batches


def _load(mSource: cute.Tensor, batch: Int32, line: Int32, position: Int32) -> list[Float32]:
    """Zero outside the tensor."""
    batches, lines, length = mSource.shape
    start, wanted = mSource[batch, line, None].iterator.toint(), (batch < batches) & (line < lines)
    return words.decode(words.load_up_to(start + 4 * Int64(position), start + 4 * Int64(length), 4, wanted), Float32, 4)


def _store(k_inner: bool, mLimbs: cute.Tensor, coord: list[Int32], values: list[Float32]) -> None:
    k, pairs = coord[1 + k_inner], cute.make_rmem_tensor(_VECTOR // 2, Int32)
    for limb in range(LIMBS):
        rests = []
        for i in range(_VECTOR // 2):
            pairs[i] = pack_pair(values[2 * i], values[2 * i + 1], BFloat16)
            rests += [
                value - part for value, part in zip(values[2 * i :], unpack_pair(pairs[i], BFloat16), strict=False)
            ]
        place = list(coord)
        place[1 + k_inner] = (k // LIMB_CHUNK * LIMBS + limb) * LIMB_CHUNK + k % LIMB_CHUNK
        run_at(mLimbs, tuple(place), _VECTOR // 2, Int32).store(pairs.load())
        values = rests


def _extremes(lines: list[list[Float32]]) -> list[Int32]:
    """Over the warp, in the form that `leave_unless_chosen` reads. Zeros do not count."""
    most, least = Int32(0), Int32((1 << 31) - 1)
    for value in (value for line in lines for value in line):
        bits = value.bitcast(Int32)
        most = cutlass.max(most, bits & ((1 << 31) - 1))
        least = cutlass.min(least, (bits - 1) & ((1 << 31) - 1))
    return [cute.arch.warp_redux_sync(extreme, "max") for extreme in ((most >> 23) + 1, 255 - (least >> 23))]


@cute.jit
def _split(
    k_inner: cutlass.Constexpr, mSource: cute.Tensor, mLimbs: cute.Tensor, mRange: cute.Tensor, at: Int32, first: Int32
) -> None:
    piece, band, batch = thread_coord(*_threads(k_inner, mSource), first_block=first)
    follow_previous_kernel(True)
    lines = [_load(mSource, batch, band * _LINES + i, piece * _VECTOR) for i in range(_LINES)]
    known = [mRange[at + i] for i in range(2)]
    for i in cutlass.range_constexpr(_LINES):
        if (batch < mSource.shape[0]) & (band * _LINES + i < mLimbs.shape[1]):
            _store(k_inner, mLimbs, [batch, band * _LINES + i, piece * _VECTOR], lines[i])
    extremes = _extremes(lines)
    for i in cutlass.range_constexpr(2):
        if (cute.arch.lane_idx() == 0) & (extremes[i] > known[i]):
            ptx.asm("red.global.max.s32 [$0], $1;", [], (mRange.iterator + (at + i)).toint(), extremes[i], ordered=True)


@cute.kernel
def _kernel(k_inner: cutlass.Constexpr, sources: Any, limbs: Any, mRange: cute.Tensor, blocks_of_a: Int32) -> None:
    if cute.arch.block_idx()[0] < blocks_of_a:
        _split(k_inner[0], sources[0], limbs[0], mRange, Int32(0), Int32(0))
    else:
        _split(k_inner[1], sources[1], limbs[1], mRange, Int32(2), blocks_of_a)


@cute.jit
def split_limbs(
    k_inner: cutlass.Constexpr,  # for a and for b
    mA: cute.Tensor,  # (batch, lines, K) if `k_inner`, else (batch, K, lines); the last mode is contiguous
    mB: cute.Tensor,
    mLimbsA: cute.Tensor,  # likewise, with K padded to whole chunks
    mLimbsB: cute.Tensor,
    mRange: cute.Tensor,
    stream: cuda.CUstream,
) -> None:
    blocks = blocks_over(_threads(k_inner[0], mA)), blocks_over(_threads(k_inner[1], mB))
    launch_blocks(
        _kernel(k_inner, (mA, mB), (mLimbsA, mLimbsB), mRange, blocks[0]), blocks[0] + blocks[1], True, stream
    )
