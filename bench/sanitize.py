"""Launches every kernel family on ragged sizes under compute-sanitizer."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys

import torch

import cute_kernels as ck
from cute_kernels import GemmConfig

_DENSE = [
    GemmConfig("naive"),
    GemmConfig("simt"),
    GemmConfig("mma", split_k=2),
    GemmConfig("wgmma", (16, 64, 128), swap=True, split_k=3),
    GemmConfig("wgmma", (128, 256, 64), stages=2, persistent=True, cluster=(2, 1)),
    GemmConfig("wgmma", (64, 64, 64), stages=3, persistent=True, teams=2),
]
_PACKED = [
    GemmConfig("mma", (16, 64, 128), stages=2, tma=False),
    GemmConfig("mma", (8, 64, 128), stages=2, split_k=2, tma=True),
    GemmConfig("wgmma", (32, 64, 128), stages=2, split_k=2),
    GemmConfig("wgmma", (128, 256, 128), stages=2, persistent=True),
]
_NARROWING = [GemmConfig("wgmma", (96, 64, 64), stages=2, swap=True, persistent=on) for on in (False, True)]
_STREAM_K = [GemmConfig("wgmma", (64, 128, 128), stages=2, persistent=on, stream_k=True) for on in (False, True)]
_STREAM_K_PAIRS = [GemmConfig("wgmma", (96, 64, 64), stages=2, swap=True, cluster=(2, 1), stream_k=True)]


def _random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device="cuda").to(dtype)


def _runnable(configs: list[GemmConfig]) -> list[GemmConfig]:
    return [config for config in configs if ck.sm_version() == 90 or not (config.kernel == "wgmma" or config.tma)]


def _products() -> None:
    x, weight, bias, residual = _random(70, 712), _random(288, 712), _random(288), _random(70, 288)
    packed = ck.quantize(weight, symmetric=False)
    for operand, configs in ((weight, _DENSE), (packed, _PACKED)):
        for config in _runnable(configs):
            ck.linear(x, operand, bias, activation="silu", residual=residual, config=config)
        ck.gated_linear(x, operand)
    ck.linear(_random(1100, 64), _random(1096, 64), config=_runnable(_DENSE)[-1])  # several tiles for each block
    ck.linear(_random(300, 712), weight, config=GemmConfig("mma", split_k=2))  # enough outputs to sum in runs
    for config in _runnable(_NARROWING):
        ck.linear(_random(140, 712), weight, residual=_random(140, 288), config=config)
    ck.linear(_random(5, 131), ck.quantize(_random(67, 131)))
    packed.dequantize()
    for config in _runnable(_STREAM_K):
        ck.linear(_random(70, 2056), ck.quantize(_random(288, 2056)), bias, config=config)
    for config in _runnable(_STREAM_K_PAIRS):
        ck.linear(_random(140, 2056), _random(288, 2056), config=config)
    shuffled = ck.QuantizedWeight.from_codes(
        *packed.to_codes(), bits=4, group_size=128, g_idx=torch.randperm(712) // 128
    )
    for rows in (3, 70):
        ck.linear(x[:rows], shuffled)
    a, b = (ck.quantize_fp8(matrix)[0] for matrix in (x, weight))
    for config in _runnable([GemmConfig("mma"), GemmConfig("wgmma")]):
        for shapes in (((70, 1), (1, 288)), ((70, 6), (6, 3))):
            codes = (a, b.T) if ck.sm_version() >= 89 else (a.view(torch.int8), b.view(torch.int8).T)
            ck.scaled_mm(*codes, *(_random(*shape, dtype=torch.float32) for shape in shapes), config=config)
    for config in _runnable([GemmConfig("wgmma")]):
        ck.matmul(x.float(), weight.float().T.contiguous(), config=config)
        ck.matmul(_random(1, 131, dtype=torch.float32), _random(131, 72, dtype=torch.float32), config=config)


def _rows() -> None:
    for x in (_random(5, 127), _random(3, 4104), _random(2, 70001)):
        ck.add_rms_norm(x, x, x[0], fp8=True)
        ck.softmax(x)
        ck.sum(x, 0)
        ck.amax(x)
        ck.rms_norm(x, x[0].clone())
        ck.pad_rows(x, column_major=True)
    x = _random(340, 50257)  # large enough to prefetch
    ck.rms_norm(x, x[0].clone())
    ck.sum(x.view(-1, 85), 0)
    x = _random(37, 3, 128)
    ck.rope(x, 5)
    ck.add(x, x[0])
    ck.quantize_fp8(x, "group")
    ck.pad_rows(x.flatten(1), column_major=True)


def run() -> None:
    if not shutil.which("compute-sanitizer"):
        raise SystemExit("bench: compute-sanitizer is not on PATH; it comes with the CUDA toolkit")
    launch = [sys.executable, "-m", __name__]
    subprocess.run(launch, check=True)  # compiles at full speed
    # Each tensor gets an allocation of its own, so that memcheck knows where it ends.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    options = ["--report-api-errors", "no", "--error-exitcode", "1", "--kernel-name", "kns=kernel_cutlass"]
    tools = {
        tool: subprocess.Popen(["compute-sanitizer", "--tool", tool, *options, *launch], env=environment)
        for tool in ("memcheck", "racecheck")
    }
    failed = [tool for tool, process in tools.items() if process.wait()]
    raise SystemExit(f"bench: {' and '.join(failed)} found errors" if failed else 0)


if __name__ == "__main__":
    _products()
    _rows()
    torch.cuda.synchronize()
