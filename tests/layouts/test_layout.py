import pickle
import subprocess
import sys
from pathlib import Path
from random import Random

import numpy as np
import pytest

import layouts as L
from tests.layouts import brute

A = L.Layout((4, (2, 3)), (2, (1, 8)))


def test_coordinates_of_every_depth_agree():
    assert A(17) == A(1, 4) == A(1, (0, 2)) == A((1, (0, 2))) == A(np.int64(17)) == 18
    assert (L.size(A), L.cosize(A), L.rank(A), L.depth(A), L.idx2crd(17, A.shape)) == (24, 24, 2, 2, (1, (0, 2)))
    assert L.cosize(L.Layout((2, 4), (2, 4))) == 15


def test_values_and_bounds_match_brute_force():
    random = Random(0)
    for _ in range(300):
        layout = brute.layout(random, strides=range(-9, 20))
        table = brute.table(layout)
        assert layout.offsets() == table == [layout(i) for i in range(len(table))]
        assert layout.extended(np.arange(-99, 99)).tolist() == [brute.value(layout, i) for i in range(-99, 99)]
        assert L.cosize(layout) == max(table) - min(table) + 1


def test_layouts_are_values():
    swizzled = L.SwizzledLayout(L.Swizzle(2, 0, 2), A, 3)
    for thing in (A, swizzled, swizzled.swizzle):
        assert {thing: 1}[pickle.loads(pickle.dumps(thing))]
        assert eval(repr(thing), vars(L)) == thing == L.parse(str(thing))
    assert L.Layout([4, [2, np.int32(3)]], [2, [1, 8]]) == A
    with pytest.raises(AttributeError):
        A.shape = 3


def test_a_slice_keeps_the_open_modes():
    assert A.slice(None, (1, None)) == (L.Layout((4, 3), (2, 8)), 1)
    swizzled = L.composition(L.Swizzle(2, 0, 2), A)
    row, offset = swizzled.slice(3, None)
    assert [offset + row(j) for j in range(6)] == [swizzled(3, j) for j in range(6)]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: A(24), L.LayoutError, "outside shape"),
        (lambda: A(-1), L.LayoutError, "outside shape"),
        (lambda: A(1, 2, 3), L.LayoutError, "3 entries"),
        (lambda: A(1.0), TypeError, "float"),
        (lambda: L.Layout((2, 0)), L.LayoutError, "positive"),
        (lambda: L.Layout((2, 2), 1), L.LayoutError, "nested alike"),
        (lambda: L.Layout((2, True)), TypeError, "bool"),
        (lambda: L.Layout((1,) * 2000), L.LayoutError, "limit is 1024"),
        (lambda: L.Layout((2**600, 2**600)), L.LayoutError, "below 2"),
        (lambda: L.Layout(2**40).offsets(), L.LayoutError, "at most"),
        (lambda: L.Swizzle(3, 4, 2), L.LayoutError, "overlap"),
        (lambda: L.Swizzle(1, 10**9, 1), L.LayoutError, "64 bits"),
        (lambda: L.Swizzle(1, 0, 3).to_elements(16), L.LayoutError, "split an element"),
        (lambda: L.coalesce("4:1"), TypeError, "parse"),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_swizzles_match_their_bits_and_swizzled_bounds_are_exact():
    random = Random(1)
    for _ in range(300):
        bits, base = random.randrange(4), random.randrange(3)
        shift = random.choice((1, -1)) * (bits + random.randrange(3))
        swizzle = L.Swizzle(bits, base, shift)
        layout = L.SwizzledLayout(swizzle, brute.layout(random, strides=range(-3, 30)), random.randrange(200))
        wanted = []
        for offset in brute.table(layout.layout):
            digits = [(offset + layout.offset) >> i & 1 for i in range(20)]
            for i in range(base, base + bits):
                digits[i - min(shift, 0)] ^= digits[i + max(shift, 0)]
            wanted.append(sum(digit << i for i, digit in enumerate(digits)) - (digits[19] << 20))
        assert layout.offsets() == wanted
        assert layout.bounds() == (min(wanted), max(wanted))


def test_a_swizzle_changes_units():
    on_bytes = L.Swizzle(3, 4, 3)
    for bits in (4, 16, 32):
        on_elements = on_bytes.to_elements(bits)
        assert on_elements.to_bytes(bits) == on_bytes
        assert all(on_elements(i) * bits == 8 * on_bytes(i * bits // 8) for i in range(0, 4096, 2))


def test_layouts_and_swizzles_are_immutable_values():
    texts = ["8:1", "8:2", "S<3,3,3> o 0 o 8:1", "S<3,3,3> o 1 o 8:1", "S<2,3,3> o 0 o 8:1"]
    values = [*map(L.parse, texts), L.Swizzle(3, 3, 3), L.Swizzle(3, 4, 3)]
    for value in values:
        twin = pickle.loads(pickle.dumps(value))
        assert [other for other in values if other == twin] == [value] and hash(twin) == hash(value)
        assert eval(repr(value), vars(L)) == value
        with pytest.raises(AttributeError, match="immutable"):
            setattr(value, value.__match_args__[0], 1)
        with pytest.raises(AttributeError, match="immutable"):
            delattr(value, value.__match_args__[0])
    assert L.Layout(8, 1) != (8, 1)


def test_the_core_loads_quickly_and_needs_the_standard_library_only(tmp_path):
    code = (
        "import sys, time; start = time.process_time(); import layouts as L; took = time.process_time() - start;"
        "import layouts.cli; L.draw(L.find_swizzle(L.Layout((64, 8)), 'ldmatrix.x4', element_bits=16).layout).svg();"
        "print(took)"
    )
    # -S hides every installed package. With -E the first run keeps its bytecode, as an installation does.
    command = [sys.executable, "-S", "-E", "-X", f"pycache_prefix={tmp_path}", "-c", code]
    runs = (subprocess.check_output(command, cwd=Path(L.__file__).parents[1]) for _ in range(30))
    assert any(float(took) < 0.05 for took in runs)  # a busy machine only ever adds time
