"""Runs of elements as 32-bit words: guarded loads and stores of 1 to 16 bytes, and the values in them."""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import BFloat16, Float16, Float32, Int32, Int64

from cute_kernels.device import ptx
from cute_kernels.device.convert import pack_pair, unpack_pair

_SUFFIXES = {1: ".u8", 2: ".u16", 4: ".b32", 8: ".v2.b32", 16: ".v4.b32"}
E4M3_MAX = 448.0


def _word_list(count: int, first: int) -> str:
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def _zeros(count: int) -> str:
    return "".join(f"mov.b32 ${i}, 0; " for i in range(count))


def _space(address: Int32 | Int64) -> str:
    return "shared" if isinstance(address, Int32) else "global"


def load(address: Int32 | Int64, size: int, wanted: Any) -> list[Int32]:
    """`size` bytes, or zeros unless `wanted`. An `Int32` address is in shared memory, an `Int64` in global."""
    if size > 16:
        return [word for start in range(0, size, 16) for word in load(address + start, 16, wanted)]
    count = max(1, size // 4)
    access = f"@p ld.{_space(address)}{_SUFFIXES[size]} {_word_list(count, 0)}, [${count}];"
    text = f"{{ .reg .pred p; setp.ne.b32 p, ${count + 1}, 0; {_zeros(count)}{access} }}"
    return ptx.asm(text, [Int32] * count, address, Int32(wanted), ordered=True)


def store(address: Int32 | Int64, size: int, words: Sequence[Int32], wanted: Any) -> None:
    for start in range(0, size, 16):
        part = words[start // 4 : start // 4 + 4]
        access = f"@p st.{_space(address)}{_SUFFIXES[min(size, 16)]} [$0], {_word_list(len(part), 2)};"
        text = f"{{ .reg .pred p; setp.ne.b32 p, $1, 0; {access} }}"
        ptx.asm(text, [], address + start, Int32(wanted), *part, ordered=True)


def load_up_to(address: Int64, end: Int64, item: int, wanted: Any) -> list[Int32]:
    """An aligned 16 bytes, or zeros unless `wanted`. No byte from `end` on is read."""
    unit = min(item, 4)
    singly = "".join(
        f"setp.gt.s32 p, n, {at}; mov.b32 t{at}, 0; @p ld.global{_SUFFIXES[unit]} t{at}, [$4 + {at}]; "
        for at in range(0, 16 - unit, unit)
    )
    singly += "".join(
        f"mad.lo.u32 ${at // 4}, t{at}, {1 << at % 4 * 8}, ${at // 4}; " for at in range(0, 16 - unit, unit)
    )
    text = (
        "{ .reg .pred p, q; .reg .b32 n, t<16>; .reg .b64 left; sub.s64 left, $5, $4; setp.ne.b32 p, $6, 0; "
        f"setp.ge.and.s64 p|q, left, 16, p; {_zeros(4)}@p ld.global.v4.b32 {_word_list(4, 0)}, [$4]; "
        f"@!q bra WHOLE; cvt.u32.u64 n, left; {singly}WHOLE: }}"
    )
    return ptx.asm(text, [Int32] * 4, address, end, Int32(wanted), ordered=True)


def copy_to_shared(target: Int32, source: Int64, valid_bytes: Int32, wanted: Any) -> None:
    """`cp.async` of 16 bytes through L1, of which all after the first `valid_bytes` become zero and are not read."""
    text = "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p cp.async.ca.shared.global [$0], [$1], 16, $2; }"
    ptx.asm(text, [], target, source, valid_bytes, Int32(wanted), ordered=True)


def shifted(words: Sequence[Int32], shift: Int32) -> list[Int32]:
    """All but 16 of these bytes, from byte `shift` on."""
    count = len(words) - 4
    for step in (2, 1):
        moved = (shift & 4 * step) != 0
        words = [Int32(cutlass.select_(moved, far, near)) for near, far in zip(words, words[step:], strict=False)]
    funnel = "shf.r.wrap.b32 $0, $1, $2, $3;"
    return [ptx.asm(funnel, [Int32], words[i], words[i + 1], shift << 3)[0] for i in range(count)]


def _permute(low: Int32, high: Int32, selector: int) -> Int32:
    return ptx.asm("prmt.b32 $0, $1, $2, $3;", [Int32], low, high, selector)[0]


def join(fields: Sequence[Int32], bits: int) -> list[Int32]:
    """Packs the low `bits` of each field into words, the first one lowest."""
    if bits >= 32 or len(fields) == 1:
        return list(fields)
    selector = 0x0040 if bits == 8 else 0x5410
    return join([_permute(a, b, selector) for a, b in zip(fields[::2], fields[1::2], strict=True)], 2 * bits)


def decode(words: Sequence[Int32], dtype: Any, count: int) -> list[Any]:
    """The first `count` elements, as `Float32`, `Int32` or `Int64`."""
    if dtype is Float32:
        return [word.bitcast(Float32) for word in words]
    if dtype in (Float16, BFloat16):
        return [value for word in words for value in unpack_pair(word, dtype)][:count]
    if dtype is Int64:
        return [ptx.asm("mov.b64 $0, {$1, $2};", [Int64], *words[i : i + 2])[0] for i in range(0, 2 * count, 2)]
    if dtype is Int32:
        return list(words)
    starts = range(0, count * dtype.width, dtype.width)
    raised = [words[start // 32] << (32 - dtype.width - start % 32) for start in starts]
    return [x >> (32 - dtype.width) if dtype.signed else ptx.shift_right(x, 32 - dtype.width) for x in raised]


def _e4m3_by_integers(x: Float32) -> Int32:
    """For GPUs before sm_89. Adding a power of two rounds the magnitude to the format's step."""
    magnitude = ptx.asm("min.f32 $0, $1, $2;", [Float32], abs(x), Float32(E4M3_MAX))[0]
    exponent = Int32(cutlass.max(magnitude.bitcast(Int32) >> 23, 121))
    steps = (magnitude + ((exponent + 20) << 23).bitcast(Float32)).bitcast(Int32) & 0x1F
    code = Int32(cutlass.select_(x == x, ((exponent - 121) << 3) + steps, Int32(0x7F)))
    return code | (x.bitcast(Int32) >> 24 & 0x80)


def encode(values: Sequence[Any], dtype: Any, sm: int) -> list[Int32]:
    """Floats are rounded to nearest, and e4m3 saturates. Integers wrap."""
    if dtype is Int64:
        return [word for value in values for word in ptx.asm("mov.b64 {$0, $1}, $2;", [Int32, Int32], Int64(value))]
    if issubclass(dtype, cutlass.Integer):
        return join([Int32(value) for value in values], dtype.width)
    floats = [Float32(value) for value in values]
    if dtype is Float32:
        return [value.bitcast(Int32) for value in floats]
    pairs = list(zip(floats[::2], floats[1::2] or floats, strict=True))
    if dtype.width == 16:
        return [pack_pair(first, second, dtype) for first, second in pairs]
    if sm < 89:
        return join([_e4m3_by_integers(value) for value in floats], 8)
    text = "{ .reg .b16 t; cvt.rn.satfinite.e4m3x2.f32 t, $2, $1; cvt.u32.u16 $0, t; }"
    return join([ptx.asm(text, [Int32], first, second)[0] for first, second in pairs], 16)


def rounded(value: Any, dtype: Any) -> Any:
    """What a store as `dtype` and a load would make of it."""
    return decode(encode([value], dtype, 0), dtype, 1)[0]
