"""Stream-K: the rule that cuts the tails, and products whose helpers are on time, late or crowded out."""

import random
from dataclasses import replace

import pytest
import torch

import cute_kernels as ck
from cute_kernels import GemmConfig
from cute_kernels.gemm import eager, steps
from cute_kernels.gemm.inspection import plan_of
from cute_kernels.gemm.tails import share_tails
from tests.products import check_gated, check_linear, check_matmul
from tests.support import FP32, meta, randn, sass

# (M, N, K), packed, config
CASES = {
    "one wave": ((40, 4600, 4104), True, GemmConfig("wgmma", (40, 64, 256), warps=(1, 4, 2))),
    "few tiles": ((60, 520, 4096), True, GemmConfig("wgmma", (64, 128, 128))),
    "persistent": ((1000, 3584, 4096), True, GemmConfig("wgmma", (256, 128, 64), persistent=True)),
    "several waves": ((2600, 2056, 2104), False, GemmConfig("wgmma", (128, 128, 64), persistent=True)),
    "pairs": ((280, 5000, 4096), False, GemmConfig("wgmma", (160, 128, 64), cluster=(2, 1), swap=True)),
    "persistent pairs": (
        (1400, 2056, 2104),
        False,
        GemmConfig("wgmma", (128, 128, 64), cluster=(1, 2), persistent=True),
    ),
}


def operands(name):
    (m, n, k), packed, config = CASES[name]
    x, weight = randn(m, k), randn(n, k, scale=k**-0.5)
    weight, config = ck.quantize(weight) if packed else weight, replace(config, stream_k=True)
    assert plan_of(ck.linear, x, weight, config=config).spec.stream_k
    return x, weight, config


def test_tails_leave_a_head_and_end_no_later_than_it():
    rng = random.Random(0)
    spec = plan_of(ck.linear, meta(512, 512), meta(512, 512), config=CASES["several waves"][2], arch="sm_90a").spec
    shared = 0
    for _ in range(2000):
        units, slots, length = rng.randint(1, 600), rng.randint(1, 140), rng.randint(1, 300)
        if tails := share_tails(spec, units, length, slots):
            shared += 1
            assert 0 < tails.units == units % slots <= slots - tails.helpers
            assert 0 < tails.each * tails.length <= length - tails.length
    assert shared > 1000


def test_a_product_with_no_idle_blocks_runs_without_it():
    config = GemmConfig("wgmma", (128, 128, 64), persistent=True, stream_k=True)
    plan = plan_of(ck.linear, meta(12 * 128, 4096), meta(11 * 128, 4096), config=config, arch="sm_90a")
    assert not plan.config.stream_k and not plan.scratch


@pytest.mark.parametrize("name", CASES)
def test_machine_code(name):
    (m, n, k), packed, config = CASES[name]
    weight = ck.quantize(meta(n, k)) if packed else meta(n, k)
    record = ck.explain(ck.linear, meta(m, k), weight, config=replace(config, stream_k=True), arch="sm_90a")
    assert record.stack_bytes == 0
    assert "ATOMG.E.EXCH.64" in sass(record.kernels[0])


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("name", CASES)
def test_owners_that_do_not_wait_get_the_same_bits(name, monkeypatch):
    x, weight, config = operands(name)
    options = {"bias": randn(weight.shape[0]), "activation": "silu", "residual": randn(len(x), weight.shape[0])}
    first = check_linear(x, weight, config, **options)
    for patience in (steps._PATIENCE, 0):
        monkeypatch.setattr(steps, "_PATIENCE", patience)
        monkeypatch.setattr(eager.plans, "entries", {})
        for _ in range(20):  # in turn with other inputs, whose sums would show if a flag were stale
            ck.linear(-x, weight, config=config, **options)
            assert torch.equal(ck.linear(x, weight, config=config, **options), first)


@pytest.mark.gpu
@pytest.mark.hopper
def test_two_streams_at_once():
    calls = [operands(name) for name in ("one wave", "persistent", "few tiles", "pairs")]
    serial = [ck.linear(x, weight, config=config) for x, weight, config in calls]
    streams, wrong = [torch.cuda.Stream() for _ in calls], [torch.zeros((), device="cuda") for _ in calls]
    torch.cuda.synchronize()
    for _ in range(300):
        for (x, weight, config), wanted, stream, count in zip(calls, serial, streams, wrong, strict=True):
            with torch.cuda.stream(stream):
                count += (ck.linear(x, weight, config=config) != wanted).sum()
    torch.cuda.synchronize()
    assert not any(wrong)


@pytest.mark.gpu
@pytest.mark.hopper
def test_gates_batches_and_fp32():
    persistent = GemmConfig("wgmma", (128, 256, 128), persistent=True, stream_k=True)
    check_gated(randn(300, 4096), ck.quantize(randn(7168, 4096, scale=0.02)), persistent)
    check_matmul(randn(5, 500, 4096), randn(5, 4096, 520), GemmConfig("wgmma", (128, 128, 64), stream_k=True))
    limbs = GemmConfig("wgmma", (128, 128, 32), stream_k=True)
    check_matmul(randn(1000, 2048, dtype=FP32), randn(2048, 1200, dtype=FP32), limbs)
