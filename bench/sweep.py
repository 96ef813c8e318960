"""Times the likeliest configs of products, and shows how far the default is behind the fastest."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch

import cute_kernels as ck
from bench.report import Report, precompile_calls
from bench.scaled import scaled_operands
from bench.shapes import DENSE, LAYERS
from cute_kernels.gemm import rules
from cute_kernels.gemm.config import GemmConfig, Problem
from cute_kernels.gemm.inspection import plan_of
from cute_kernels.runtime import timing

_CHECKED_CANDIDATES, _CHECKED_TOKENS = 8, (1, 16, 32, 64, 128, 320, 777)


class Product(NamedTuple):
    kind: str  # "bf16", "int4", or one of `scaled.GOALS`
    m: int
    n: int
    k: int
    activation: str | None = None
    transposed: bool = False  # the weight is contiguous along N

    @property
    def op(self) -> Callable[..., Any]:
        return ck.linear if self.kind in ("bf16", "int4") else ck.scaled_mm

    def operands(self, device: str) -> tuple[Any, ...]:
        kind, m, n, k, _, transposed = self
        if self.op is ck.scaled_mm:
            return scaled_operands(kind, m, n, k, device)
        x, weight = (torch.randn(rows, k, dtype=torch.bfloat16, device=device) for rows in (m, n))
        weight = (weight.view(k, n).T if transposed else weight) * k**-0.5
        return x, ck.quantize(weight) if kind == "int4" else weight

    def problem(self) -> Problem:
        problem = plan_of(self.op, *self.operands("meta"), activation=self.activation).problem
        assert problem is not None
        return problem

    def likeliest(self, count: int) -> list[GemmConfig]:
        problem = self.problem()
        return list(itertools.islice(rules.candidates(problem, rules.default_kernel(problem)), count))


def _time(product: Product, configs: Sequence[GemmConfig]) -> dict[GemmConfig, float]:
    first = product.operands("cuda")
    sets = [copy.deepcopy(first) for _ in range(timing.cold_copies(first[0].nbytes + first[1].nbytes))]

    def call(config: GemmConfig, i: int) -> None:
        product.op(*sets[i], activation=product.activation, config=config)

    return timing.device_times({c: (functools.partial(call, c), len(sets)) for c in configs}, rounds=3, rested=True)


def sweep(products: Sequence[Product], count: int) -> Iterator[tuple[Product, dict[GemmConfig, float]]]:
    """The microseconds of each product's `count` likeliest configs, from the default on."""
    configs = {product: product.likeliest(count) for product in products}
    precompile_calls(
        (product.op, operands, {"activation": product.activation, "config": config})
        for product in configs
        for operands in [product.operands("meta")]
        for config in configs[product]
    )
    return ((product, _time(product, configs[product])) for product in configs)


def _changes(default: GemmConfig, other: GemmConfig) -> str:
    return ", ".join(f"{name}={value}" for name, value in other.given().items() if value != getattr(default, name))


def run(folder: Path) -> None:
    products = [Product("int4", m, n, k) for n, k in LAYERS["unseen"] for m in _CHECKED_TOKENS]
    for kind in ("bf16", "row", "block"):
        products += [Product(kind, m, n, k) for m, n, k in DENSE["unseen"] if n % 16 == k % 16 == 0]
    rows: list[dict[str, Any]] = []
    for (kind, m, n, k, *_), times in sweep(products, _CHECKED_CANDIDATES):
        default, fastest = next(iter(times)), min(times, key=times.__getitem__)
        row = {"kind": kind, "M x N x K": f"{m} x {n} x {k}", "default": times[default]}
        rows.append(row | {"ratio": times[default] / times[fastest], "the fastest has": _changes(default, fastest)})
    report = Report("rules", folder)
    report.table(f"The default's microseconds, and over those of the fastest of {_CHECKED_CANDIDATES} configs", rows)
    ratios = {p.kind: [row["ratio"] for row in rows if row["kind"] == p.kind] for p in products}
    report.table("By kind", [{"kind": k, "mean": geometric_mean(r), "worst": max(r)} for k, r in ratios.items()])
