"""The kernels' own address arithmetic, run for one lane at a time with constants in place of the lane and the warp."""

import contextlib
import re
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import cutlass.cute as cute
import numpy as np
import pytest
import torch
from cutlass import AddressSpace, BFloat16, Float32

import cute_kernels as ck
import layouts as L
from cute_kernels.device import ptx
from cute_kernels.device.convert import DTYPES
from cute_kernels.gemm.inspection import plan_of
from cute_kernels.gemm.kernels import describe
from cute_kernels.gemm.kernels.launchers import mainloop_of, operand_type
from cute_kernels.gemm.kernels.mainloop import Task
from cute_kernels.gemm.kernels.row_store import RowStore
from cute_kernels.gemm.kernels.scheduler import Work
from cute_kernels.gemm.kernels.tma_store import staging_tile
from cute_kernels.quant.format import PACKING, RECORD_ORDER
from cute_kernels.quant.kernels.stage import lane_code_offset, lane_record_index
from layouts import gallery
from layouts.atoms import dsl_context

CALLS = {
    **gallery.CALLS,
    "fp32-kn": gallery.Call(4096, "float32", arch="sm_80", transposed=True),
    "fp8-blocks-ada": gallery.Call(4096, "float8_e4m3fn", arch="sm_89", block_scales=True),
    "int4-one-token": gallery.Call(1, bits=4, symmetric=False),
    "int4-ampere": gallery.Call(64, "float16", bits=4, arch="sm_80"),
}
ARITHMETIC = (
    "device.fragments.FragC.mma",
    "device.quantized.FragS.accumulate",
    "gemm.kernels.promoted.Promoting.add",
    "gemm.kernels.promoted.LineScales",
)


def by_lane(function):
    """`function(lane)` for the 32 lanes of the second warp."""
    results = []
    with dsl_context(), mock.patch.object(cute.arch, "warp_idx", lambda: 1):
        for lane in range(32):
            with mock.patch.object(cute.arch, "lane_idx", lambda lane=lane: lane):
                results.append(function(lane))
    return results


def reads_of(function):
    """The phases of each shared-memory instruction that `function(lane)` issues."""

    def trace(lane):
        issued = []

        def asm(text, results, *operands, ordered=False):
            if "shared" in text:
                issued.append((re.sub(r" .*", "", text), operands[0].value))
            return [kind(0) for kind in results]

        with mock.patch.object(ptx, "asm", asm):
            function(lane)
        return issued

    instructions = zip(*by_lane(trace), strict=True)
    return [L.phases([address for _, address in lanes], lanes[0][0]) for lanes in instructions]


def mainloop_reads(spec, a, b):
    kind, dtype = mainloop_of(spec), operand_type(spec, DTYPES[b.dtype])
    feeds = kind.feeds(spec, describe._stand_in(b, dtype), describe._stand_in(a, dtype), None)
    tiles = [replace(feed.tile, base=SimpleNamespace(toint=lambda: 0)) for feed in feeds]

    def one_stage(lane):
        gains = cute.make_rmem_tensor((spec.tile[0],), Float32)
        mainloop = kind(Task(spec, tiles, Work(0, 0, 0, None), (gains, None)))
        if spec.kernel == "simt":
            mainloop.accumulators = [0.0] * spec.accumulators
        return list(mainloop.issue(1)) if spec.weights and spec.kernel == "wgmma" else mainloop.multiply(1)

    with contextlib.ExitStack() as stack:  # the arithmetic is left out
        for name in ARITHMETIC:
            stack.enter_context(mock.patch(f"cute_kernels.{name}", lambda *_: None))
        stack.enter_context(mock.patch.object(cute.math, "fma", lambda *_: 0.0))
        if spec.kernel == "wgmma":
            stack.enter_context(
                mock.patch.multiple(
                    kind, **dict.fromkeys(("tiled_mma", "descriptors", "wgmma", "at_width"), mock.DEFAULT)
                )
            )
        return reads_of(one_stage)


def ways(reads):
    return max(phase.wavefronts for phases in reads for phase in phases)


def matrix_ways(tile):
    """Of all the blocks of 8 lines by 16 bytes in a tile, as `explain` prints it."""
    bits = int(re.search(r"\[(\d+)b\]", tile)[1])
    return L.bank_conflicts(L.parse(tile), "ldmatrix.x1", element_bits=bits).ways


@pytest.mark.parametrize("name", CALLS)
def test_main_loops_read_shared_memory_without_conflicts(name):
    plan = CALLS[name].plan()
    spec, types = plan.spec, plan.product.kernel.tensor_types[:2]
    if spec.weights or (spec.scaling and spec.scaling.blocks) or spec.kernel != "wgmma":
        assert ways(mainloop_reads(spec, *types)) == 1
    if spec.kernel == "wgmma":  # the hardware reads its operands in the same blocks as ldmatrix
        tiles = [text for role, text in describe.describe(spec, *types)[1].items() if role[7:] in ("A", "B", "x")]
        assert set(map(matrix_ways, tiles)) == {1}


@pytest.mark.parametrize("name", CALLS)
def test_results_leave_through_shared_memory_without_conflicts(name):
    plan = CALLS[name].plan()
    spec, out = replace(plan.spec, cluster_parts=1), plan.product.kernel.tensor_types[2]
    if spec.store_rounds:
        tile = describe._tile_text(staging_tile(spec, describe._stand_in(out, DTYPES[out.dtype])))
        assert matrix_ways(tile) == 1
        return
    epilogue = SimpleNamespace(along=out.unit, vector=spec.vector)

    def add_parts(lane):
        memory = SimpleNamespace(base=cute.make_ptr(Float32, 0, AddressSpace.smem))
        store = RowStore(SimpleNamespace(spec=spec), epilogue, memory)
        store.base = SimpleNamespace(toint=lambda: 0)
        store.total(store.own_sums(lane, 0))

    assert ways(reads_of(add_parts)) == 1


@pytest.mark.parametrize(("bits", "wanted"), [(0, 8), (2, 2)])
def test_the_trace_sees_the_conflicts_of_a_narrower_swizzle(bits, wanted):
    x = torch.empty(256, 256, dtype=torch.bfloat16, device="meta")
    plan = plan_of(ck.matmul, x, x, config=ck.GemmConfig("mma", (32, 32, 64), swizzle=L.Swizzle(bits, 4, 3)))
    assert ways(mainloop_reads(plan.spec, *plan.product.kernel.tensor_types[:2])) == wanted


@pytest.mark.parametrize("name", gallery.CALLS)
def test_the_gallery_draws_each_kernels_layouts(name):
    exhibit = gallery.exhibit(name)
    assert sum(role.startswith("shared") for role in exhibit.layouts) >= 2
    assert all(picture.text().startswith(role) for role, picture in exhibit.pictures.items())
    assert exhibit.layouts.get("packed codes") == PACKING.get(gallery.CALLS[name].bits)


@pytest.mark.parametrize("symmetric", [True, False])
def test_a_product_through_the_packed_int4_bytes(symmetric):
    """Each lane takes the 16 bytes and the record entries that it takes in the kernel, and nothing else."""
    weight, x = ck.quantize(torch.randn(32, 128), 4, 64, symmetric), np.random.default_rng(0).standard_normal((8, 128))
    storage, mma = weight._storage, L.mma_atom("mma.m16n8k16.bf16")
    tiles, records = (array.numpy().view(np.uint8).reshape(2, 2, -1) for array in (storage.codes, storage.groups))
    starts = by_lane(lambda lane: lane_code_offset(storage.format, BFloat16))
    entries = np.array(by_lane(lambda lane: lane_record_index()))[:, None]
    places = [L.idx2crd(mma.a(0, value), (16, 16)) for value in range(8)]  # of lane 0; the others are shifted copies
    a_rows = entries + [RECORD_ORDER(row) for row, _ in places]
    c_rows = entries + [RECORD_ORDER(mma.c(0, value) % 16) for value in range(4)]
    result = np.zeros((32, 8))
    for k_tile, row_tile in np.ndindex(2, 2):
        words = [int.from_bytes(tiles[k_tile, row_tile, start : start + 16], "little") for start in starts]
        scales, zeros = records[k_tile, row_tile, :64].view(np.float32), records[k_tile, row_tile, 64:]
        sums = None
        for k in range(0, 64, 16):
            codes = np.array([[word >> 4 * PACKING[4](i, j + k) & 15 for i, j in places] for word in words])
            b = L.to_fragments(mma.b, x[:, 64 * k_tile + k :][:, :16])
            sums = L.run_mma(mma, codes - (8 if symmetric else zeros[a_rows]), b, sums)
        result[16 * row_tile :][:16] += L.from_fragments(mma.c, sums * scales[c_rows], (16, 8))
    np.testing.assert_allclose(result, weight.dequantize().double().numpy() @ x.T, atol=1e-4)
