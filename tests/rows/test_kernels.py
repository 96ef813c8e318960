"""Plans and machine code, checked with no GPU."""

import random
import re

import pytest

import cute_kernels as ck
from cute_kernels.rows import tiling
from cute_kernels.rows.inspection import plans_of
from cute_kernels.runtime import machine_code
from cute_kernels.runtime.hardware import REFERENCE_GPUS
from tests.support import FP16, FP32, meta, sass

X, W, ODD = meta(8192, 4096), meta(4096), meta(8192, 4099)
CALLS = {
    "rms_norm": lambda: ck.rms_norm(X, W),
    "odd rms_norm": lambda: ck.rms_norm(ODD, meta(4099)),
    "long rms_norm": lambda: ck.rms_norm(meta(256, 131072), meta(131072)),
    "add_rms_norm": lambda: ck.add_rms_norm(X, X, W, fp8=True),
    "long softmax": lambda: ck.softmax(meta(256, 131072, dtype=FP32)),
    "rope": lambda: ck.rope(X.view(8192, 32, 128)),
    "quantize_fp8": lambda: ck.quantize_fp8(X, "group"),
    "sum of columns": lambda: ck.sum(ODD, 0),
    "absmax": lambda: ck.absmax(X),
    "pad_rows": lambda: ck.pad_rows(X[1:], 8, True),
    "mul": lambda: ck.mul(X, W),
}


def kernels(call, arch="sm_90a"):
    return [launch.kernel for plan in plans_of(call, arch) for launch in plan.launches]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("name", CALLS)
def test_loads_are_16_bytes_wide_and_nothing_spills(name, arch):
    kernel = kernels(CALLS[name], arch)[0]
    assert machine_code.resources(kernel).stack_bytes == 0
    loads = re.findall(r"LDG\.E\S*", sass(kernel))
    if name == "sum of columns":  # of an odd width, whose last vector is read in elements
        loads = [load for load in loads if ".U16" not in load]
    assert len([load for load in loads if ".128" in load]) >= max(2, len(loads) - 2)


@pytest.mark.parametrize("name", ["rms_norm", "odd rms_norm", "add_rms_norm", "long softmax", "quantize_fp8"])
def test_a_row_op_is_one_launch_with_no_scratch(name):
    (plan,) = plans_of(CALLS[name], "sm_90a")
    assert len(plan.launches) == 1 and not plan.scratch


@pytest.mark.parametrize(("op", "instruction"), [(ck.add, r"H(ADD|FMA)2"), (ck.maximum, r"HMNMX2\S*NAN")])
def test_halves_are_computed_in_pairs(op, instruction):
    code = sass(kernels(lambda: op(meta(1 << 20, dtype=FP16), meta(1 << 20, dtype=FP16)))[0])
    assert re.search(instruction, code) and "F2FP" not in code


@pytest.mark.parametrize("arch", REFERENCE_GPUS)
def test_every_tiling_can_be_launched_and_covers_its_row(arch):
    gpu, draw = REFERENCE_GPUS[arch], random.Random(0)
    for _ in range(2000):
        rows, length, batches = (round(2 ** draw.uniform(0, bits)) for bits in (20, 17, 6))
        vector = draw.choice([1, 2, 4, 8])
        resident = tiling.for_resident(gpu, rows, length, vector, draw.choice([1, 2]), draw.random() < 0.5)
        assert resident is None or resident.span * resident.cluster >= length
        along, along_parts = tiling.for_row_reduction(gpu, rows, length, vector)
        assert along.span & (along.span - 1) == 0 and 1 <= along_parts < max(length, 2)
        down, down_parts = tiling.for_column_reduction(gpu, batches, rows, length, vector, draw.random() < 0.5)
        assert down.lines == 1 or (
            down.threads <= 32 and down.lines >= vector and 8 * down.block // 32 * vector * down.threads <= 48 << 10
        )
        assert 1 <= down_parts < max(rows, 2)
        for found in filter(None, (resident, along, down, tiling.for_map(length, vector, 2))):
            assert found.block <= 1024 and found.block % 32 == 0 and found.block % found.threads == 0
            assert found.cluster == 1 or (gpu.sm >= 90 and found.cluster <= 8)


def test_an_elementwise_op_serves_as_a_products_activation():
    twice, x = ck.elementwise(lambda x: 2 * ck.sigmoid(x)), meta(16, 256)
    assert "MUFU.EX2" in sass(ck.explain(ck.linear, x, x, activation=twice).kernels[0])
