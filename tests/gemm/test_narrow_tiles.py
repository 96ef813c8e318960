"""Tiles that give up tokens at run time, so that every M of a step is shared evenly by one kernel's tiles."""

import re

import pytest
import torch

import cute_kernels as ck
from cute_kernels import GemmConfig
from cute_kernels.gemm.inspection import plan_of
from tests.gemm import test_scaled as scaled
from tests.products import assert_product, cases, check_gated, check_linear, check_matmul
from tests.support import FP16, meta, randn, sass


def swapped(tokens, outputs=128, **options):
    return GemmConfig("wgmma", (tokens, outputs, 128), swap=True, **options)


CONFIGS = {
    "plain": swapped(160),
    "cluster split": swapped(96, split_k=3),
    "scratch split": swapped(96, 64, split_k=9),
    "persistent": swapped(160, persistent=True),
    "store rounds": swapped(160, persistent=True, stages=3),
    "shared tokens": swapped(160, persistent=True, cluster=(1, 2)),
    "stream-K": swapped(112, persistent=True, stream_k=True),
}
DENSE_CONFIGS = CONFIGS | {
    "shared weights": swapped(112, persistent=True, cluster=(2, 1)),
    "shared both ways": swapped(80, cluster=(2, 2), split_k=2),
    "stream-K in pairs": swapped(160, persistent=True, cluster=(2, 1), stream_k=True),
    "two teams": swapped(96, persistent=True, teams=2, warps=(1, 4, 1)),
}
TOKENS = (257, 271, 272, 273, 288, 290, 304, 305, 320)


def test_a_step_has_one_kernel_with_a_wgmma_for_each_width():
    config = CONFIGS["persistent"]
    (kernel,) = {
        plan_of(ck.linear, meta(m, 4096), meta(4096, 4096), config=config, arch="sm_90a").product.kernel for m in TOKENS
    }
    code = sass(kernel)
    assert set(re.findall(r"HGMMA\.64x(\d+)x16", code)) == {"136", "144", "152", "160"}
    assert not re.search(r"\b(LDL|STL)\b", code)


@pytest.mark.parametrize("kind", ["dense", "packed", "e4m3"])
def test_wgmmas_still_overlap(kind):
    """The compiler waits after every wgmma if it cannot keep their registers in place."""
    x, weight = meta(256, 4096), meta(4096, 4096)
    call = ck.linear, x, ck.quantize(weight) if kind == "packed" else weight
    if kind == "e4m3":
        call = ck.scaled_mm, *scaled.operands(256, 4096, 4096, scaled.E4M3, "row", "meta")
    code = sass(plan_of(*call, config=swapped(128, persistent=True), arch="sm_90a").product.kernel)
    assert 0 < 2 * code.count("WARPGROUP.DEPBAR") < code.count("GMMA.")


@pytest.mark.gpu
@pytest.mark.parametrize("config", cases(DENSE_CONFIGS))
def test_dense(config):
    weight, bias = randn(2, 4096, 328, scale=0.02), randn(328)
    for m in TOKENS:
        check_matmul(randn(2, m, 4096), weight, config, bias=bias, activation="silu", residual=randn(2, m, 328))


@pytest.mark.gpu
@pytest.mark.parametrize("config", cases(CONFIGS))
def test_packed(config):
    weight = ck.quantize(randn(328, 4096, scale=0.02))
    for m in TOKENS:
        check_linear(randn(m, 4096), weight, config)


@pytest.mark.gpu
@pytest.mark.parametrize("config", cases({"scaled late": swapped(32)}))
def test_packed_in_fp16(config):
    weight = ck.quantize(randn(328, 1024, dtype=FP16, scale=0.02))
    for m in (129, 144, 160, 192):
        check_linear(randn(m, 1024, dtype=FP16), weight, config)


@pytest.mark.gpu
@pytest.mark.parametrize("config", cases({name: CONFIGS[name] for name in ("cluster split", "stream-K")}))
@pytest.mark.parametrize("kind", ["row", "block"])
def test_e4m3(config, kind):
    for m in TOKENS:
        scaled.check(*scaled.operands(m, 336, 4096, scaled.E4M3, kind), config)


@pytest.mark.gpu
@pytest.mark.parametrize("config", cases({"plain": CONFIGS["plain"], "persistent": swapped(112, 256, persistent=True)}))
def test_gated(config):
    weight = ck.quantize(randn(1024, 1024, scale=0.03))
    for m in TOKENS:
        check_gated(randn(m, 1024), weight, config)


@pytest.mark.gpu
def test_default_configs_of_a_gated_layer():
    weight = randn(4096, 4096, scale=0.02)
    for m in (136, 200, 264, 440):
        check_gated(randn(m, 4096), weight, None)


@pytest.mark.gpu
@pytest.mark.parametrize("config", cases({"pairs": DENSE_CONFIGS["shared weights"]}))
def test_rows_and_batches_that_repeat(config):
    check_matmul(randn(1, 1, 512).expand(3, 264, 512), randn(3, 328, 512, scale=0.05).mT, config)


@pytest.mark.gpu
@pytest.mark.parametrize("config", cases({name: CONFIGS[name] for name in ("plain", "persistent")}))
def test_a_residual_in_place_over_many_waves(config):
    weight = randn(20480, 256, scale=0.06)
    for m in TOKENS:
        x, residual = randn(m, 256), randn(m, 20480)
        out = torch.clone(residual)
        ck.linear(x, weight, residual=out, out=out, config=config)
        assert_product(out, x, weight.T, residual=residual)
