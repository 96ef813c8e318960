"""Swizzles, which XOR some bits of an offset into others, and layouts that end in one."""

from __future__ import annotations

from typing import Any, TypeAlias

from layouts.layout import MOST_LISTED, Drawn, IntTuple, Layout, LayoutError, integer
from layouts.value import Value

_ADDRESS_BITS = 64


def _log2_bytes(element_bits: int) -> int:
    if integer(element_bits, "element_bits") < 1 or element_bits & (element_bits - 1):
        raise LayoutError(f"element_bits is {element_bits}; pass a power of two, such as 16 for bf16")
    return element_bits.bit_length() - 4


class Swizzle(Value, Drawn):
    """XORs the `bits` bits that start at bit `base + shift` into those that start at bit `base`.

    A negative shift XORs the low bits into the high ones. A swizzle is its own inverse.
    """

    __match_args__ = ("bits", "base", "shift")
    bits: int
    base: int
    shift: int

    def __init__(self, bits: int, base: int, shift: int) -> None:
        super().__init__(integer(bits, "bits"), integer(base, "base"), integer(shift, "shift"))
        if self.bits < 0 or self.base < 0:
            raise LayoutError(f"bits and base of {self} must not be negative")
        if abs(self.shift) < self.bits:
            raise LayoutError(f"the two bit fields of {self} overlap: |shift| must be at least bits")
        if self.bits + self.base + abs(self.shift) > _ADDRESS_BITS:
            raise LayoutError(f"the bit fields of {self} must lie within {_ADDRESS_BITS} bits")

    def __call__(self, offset: Any) -> Any:
        """Of an integer or a NumPy array."""
        mask = ((1 << self.bits) - 1) << self.base
        return offset ^ (offset >> self.shift & mask if self.shift >= 0 else (offset & mask) << -self.shift)

    @property
    def period(self) -> int:
        """The pattern repeats after this many offsets."""
        return 1 << (self.base + self.bits + abs(self.shift))

    def to_elements(self, element_bits: int) -> Swizzle:
        """This swizzle of byte addresses, as one of the offsets of elements."""
        if self.bits and self.base < _log2_bytes(element_bits):
            raise LayoutError(f"{self} on byte addresses would split an element of {element_bits} bits")
        return Swizzle(self.bits, max(0, self.base - _log2_bytes(element_bits)), self.shift)

    def to_bytes(self, element_bits: int) -> Swizzle:
        """This swizzle of the offsets of elements, as one of byte addresses."""
        if self.bits and self.base < -_log2_bytes(element_bits):
            raise LayoutError(f"{self} moves elements of {element_bits} bits within a byte")
        return Swizzle(self.bits, max(0, self.base + _log2_bytes(element_bits)), self.shift)

    def __str__(self) -> str:
        return f"S<{self.bits},{self.base},{self.shift}>"


class SwizzledLayout(Value, Drawn):
    """`swizzle(offset + layout(coordinate))`. The swizzle acts on the layout's own unit, elements."""

    __match_args__ = ("swizzle", "layout", "offset")
    swizzle: Swizzle
    layout: Layout
    offset: int

    def __init__(self, swizzle: Swizzle, layout: Layout, offset: int = 0) -> None:
        if not (isinstance(swizzle, Swizzle) and isinstance(layout, Layout)):
            raise TypeError(f"got {swizzle!r:.60} and {layout!r:.60}; pass a Swizzle and a Layout")
        super().__init__(swizzle, layout, integer(offset, "offset"))

    @property
    def shape(self) -> IntTuple:
        return self.layout.shape

    def __call__(self, *coord: IntTuple) -> int:
        return self.swizzle(self.offset + self.layout(*coord))

    def extended(self, index: Any) -> Any:
        return self.swizzle(self.offset + self.layout.extended(index))

    def slice(self, *coord: Any) -> tuple[SwizzledLayout, int]:
        """The selected offset stays inside, since a swizzle does not commute with addition."""
        layout, offset = self.layout.slice(*coord)
        return SwizzledLayout(self.swizzle, layout, self.offset + offset), 0

    def offsets(self) -> list[int]:
        return [self.swizzle(self.offset + value) for value in self.layout.offsets()]

    def bounds(self) -> tuple[int, int]:
        """The least offset and the greatest. An offset stays in its aligned block, so two blocks decide."""
        least, greatest = (self.offset + bound for bound in self.layout.bounds())
        block = self.swizzle.period >> max(self.swizzle.shift, 0) if self.swizzle.bits else 1
        width = min(block, greatest - least + 1)
        if width > MOST_LISTED:
            raise LayoutError(f"{self.swizzle} mixes blocks of {block} offsets, and at most {MOST_LISTED} are listed")
        reached = 1  # bit i: some offset is i above the least, and so some offset is i below the greatest
        for extent, step in self.layout.leaves:
            copies = 1
            while copies < extent and copies * abs(step) < width:
                more = min(copies, extent - copies)
                reached = (reached | reached << more * abs(step)) & ((1 << width) - 1)
                copies += more
        gaps = [gap for gap, bit in enumerate(reversed(bin(reached))) if bit == "1"]
        return min(self.swizzle(least + gap) for gap in gaps), max(self.swizzle(greatest - gap) for gap in gaps)

    def __str__(self) -> str:
        return f"{self.swizzle} o {self.offset} o {self.layout}"


AnyLayout: TypeAlias = Layout | SwizzledLayout


def any_layout(value: Any, name: str = "layout") -> AnyLayout:
    if not isinstance(value, Layout | SwizzledLayout):
        raise TypeError(f"{name} is {value!r:.60}; pass a Layout" + ", from `parse`" * isinstance(value, str))
    return value


def unswizzled(layout: AnyLayout) -> Layout:
    return layout.layout if isinstance(layout, SwizzledLayout) else layout
