"""A model of a kernel's time: the slowest of four limits, softly, plus what nothing overlaps.

`work` counts what a config has to do. The rates are microseconds for each unit of it, fitted so that the cheapest
config is the fastest measured. They rank configs of one family, and do not predict times.
"""

from __future__ import annotations

import math

from cute_kernels.gemm.config import Problem, oriented
from cute_kernels.gemm.rates import RATES
from cute_kernels.gemm.spec import LIMBS, KernelSpec
from cute_kernels.gemm.tails import share_tails
from cute_kernels.runtime.hardware import Gpu
from cute_kernels.runtime.views import ceil_div, round_up

LIMITS = (
    ("tensor", "power", "decode", "narrow", "few warps", "uneven warps", "thin warps", "promote", "stage"),
    ("feed", "l2", "requests", "narrow runs"),
    ("dram", "lone dram", "read twice", "short bursts", "short lines"),
    ("latency",),
)
SHARPNESS = 4  # the limits combine in this norm
_LARGE_REUSE = 350  # products that each input element takes part in, from which arithmetic is the limit
# The multiprocessors of a typical 132 that clusters of more than two blocks can reach, by processing cluster.
_CLUSTER_HOMES = (18, 18, 16, 16, 16, 16, 16, 8)


def slots(gpu: Gpu, cluster: int, blocks: int) -> int:
    """How many blocks run at once."""
    if cluster <= 2:
        return gpu.processors * blocks
    return sum(home * blocks // cluster for home in _CLUSTER_HOMES) * cluster * gpu.processors // 132


def family(spec: KernelSpec, problem: Problem) -> str:
    if not spec.tma:
        return "simt" if spec.kernel == "simt" else "cp.async"
    if spec.scaling is not None or spec.limbs:
        return "limbs wgmma" if spec.limbs else "8-bit wgmma"
    if spec.weights:
        return f"packed {spec.kernel}"
    if problem.medium:
        return "medium wgmma"
    return "large wgmma" if problem.m * problem.n > _LARGE_REUSE * (problem.m + problem.n) else "small wgmma"


def work(spec: KernelSpec, parts: int, problem: Problem) -> dict[str, float]:
    (rows, columns, k), peers = spec.tile, math.prod(spec.multicast)
    sizes = oriented((problem.m, problem.n), spec.swap)
    counts = [ceil_div(sizes[side], spec.tile[side] * spec.multicast[side]) * spec.multicast[side] for side in (0, 1)]
    total = counts[0] * counts[1] * problem.batches * parts
    in_cluster = spec.cluster_parts > 1
    cluster, share = peers * (parts if in_cluster else 1), 1 if spec.store_rounds else spec.blocks
    waves = ceil_div(total, slots(problem.gpu, cluster, share))
    load = max(ceil_div(total * share, slots(problem.gpu, cluster, share)), (waves - 1) * share + 1)  # of the busiest
    resident = min(load, share)
    warps = resident * spec.team_warps
    steps = ceil_div(ceil_div(problem.k * (LIMBS if spec.limbs else 1), k), parts)
    tails = share_tails(spec, total // peers, steps, problem.gpu.processors) if spec.stream_k else None
    longest = load * steps - (tails.length if tails else 0)
    stages, busy = longest * 1e-3, total * steps / (longest * problem.gpu.processors)

    # In cycles of one stage. Narrow wgmmas wait for shared memory.
    instructions, width = spec.stage_instructions, spec.padded_columns
    if spec.spare_columns:
        width = spec.width_for(sizes[1], counts[1])
    tensor = instructions * (width / 2 if spec.weights or spec.kernel != "wgmma" else max(width / 2, 16 + width / 4))
    decode = instructions * 16
    weight_bytes = problem.weights.bits / 8 if problem.weights else problem.item_bytes
    # The bytes of a stage that padding leaves unread, and those that come from a pair's other block.
    lines = [(sizes[side] / counts[side] if problem.medium else spec.tile[side]) for side in (0, 1)]
    saved = sum(spec.tile[side] - lines[side] / spec.multicast[1 - side] for side in (0, 1)) * k * spec.item_bytes
    megabytes = problem.batches * problem.k * (problem.n * weight_bytes + problem.m * problem.item_bytes) * 1e-6
    megabytes += problem.batches * problem.m * problem.n * 2e-6
    outputs = rows * spec.padded_columns * 1e-4
    room, arithmetic = slots(problem.gpu, cluster, spec.blocks), stages * (tensor + decode)
    crowded = total + min(total, problem.gpu.processors) > room
    # Megabytes that blocks on both halves of L2 are likely to read, and that then cross between the halves.
    readers = [counts[1 - side] // spec.multicast[1 - side] for side in (0, 1)]
    widths = oriented((problem.item_bytes, weight_bytes), spec.swap)
    crossing = sum(sizes[side] * widths[side] * (1 - 2.0 ** (1 - readers[side])) for side in (0, 1))
    crossing *= problem.k * problem.batches * 1e-6
    # A transposed tile whose extent is no multiple of 64 takes more copies, of shorter runs.
    extents = oriented(spec.tile, spec.swap)
    turned = [extent for extent, transposed in zip(extents, problem.transposed, strict=False) if transposed]
    narrow_runs = sum(extent / math.gcd(extent, 64) - extent / 64 for extent in turned)
    ring_share = min(1.0, spec.stages / steps / waves)
    return {
        "tensor": stages * tensor,
        "power": stages * tensor * busy,
        "decode": stages * decode,
        "narrow": stages * instructions * max(0, 128 - width) / 4,
        "few warps": stages * (decode if spec.weights else tensor * (1 + 3 * spec.promotes) / 4) * 4 / warps,
        "uneven warps": arithmetic * (-spec.team_warps % 4) / spec.team_warps,
        "thin warps": stages * decode * (rows == 16 * spec.warps[0]),
        "promote": stages * tensor * spec.promotes,
        "stage": stages * 100,
        "requests": stages * 100,
        "feed": stages * spec.stage_bytes / 64,
        "l2": stages * busy * (spec.stage_bytes - saved) / 64,
        "narrow runs": stages * 100 * narrow_runs,
        "dram": megabytes,
        "lone dram": megabytes / busy,
        "read twice": megabytes * (counts[1 - spec.weight_side] > spec.multicast[1 - spec.weight_side]),
        "short bursts": megabytes * 16 / rows,
        "short lines": megabytes * 128 / (k * spec.item_bytes),
        "latency": waves * steps / spec.stages,
        "launch": 1.0,
        "warps": spec.team_warps / 16,
        "persistent": float(spec.store_rounds > 0),
        "stage barriers": stages * 0.1,
        "last stage": (tensor + decode) * resident * 1e-3,
        "exposed dram": megabytes / busy,
        "padding": megabytes * (round_up(problem.m, extents[0]) / problem.m - 1),
        "lone crossing": crossing * (spec.blocks == 1),
        "cluster crossing": crossing * (cluster > 1),
        "split crossing": crossing * in_cluster,
        "swap": float(spec.swap),
        "swapped scales": stages * tensor * (spec.swap and spec.scaling is not None and spec.scaling.blocks),
        "exposed math": arithmetic / spec.stages,
        "idle": arithmetic * (1 - min(1, busy)),
        "wave": 0.0 if spec.store_rounds else waves - 1,
        "tile": 0.0 if spec.teams > 1 else load / resident - 1,
        "row store": 0.0 if spec.store_rounds else outputs * load * spec.warps[2],
        "scalar store": outputs * load / resident * (problem.n % 4 > 0),
        "shallow": stages * tensor * (spec.stages < 4) / resident,
        "tma store": outputs * (load if spec.teams == 1 else 1) * (spec.store_rounds > 0),
        "odd store": outputs * load * (spec.store_rounds > 0 and not spec.swap and columns % 32 > 0),
        "exposed store": outputs * (spec.store_rounds > 0),
        "activation": outputs * (load if spec.teams == 1 else 2) * problem.activation,
        "feed energy": stages * busy * (spec.stage_bytes - saved) / 64,
        "store rounds": load * max(0, spec.store_rounds - 1) * (spec.teams == 1),
        "pair": float(cluster > 1),
        "multicast": stages * tensor * (peers > 1),
        "cluster": float(cluster > 2),
        "cluster size": cluster / 8,
        "odd cluster": float(cluster.bit_count() > 1),
        "tight clusters": arithmetic / load * (cluster > 2 and total / resident > 0.85 * problem.gpu.processors),
        "doubled clusters": arithmetic / load * (cluster > 2 and spec.blocks > load),
        "cluster sum": outputs * load * in_cluster,
        "stream-K": float(tails is not None),
        "persistent stream-K": float(tails is not None and spec.store_rounds > 0),
        "tails": tails.each if tails else 0,
        "tail sums": spec.sums_bytes * 1e-5 * (tails is not None),
        "scratch": float(parts > 1 and not in_cluster),
        "scratch parts": parts / 16 * (not in_cluster),
        "scratch bytes": parts * problem.batches * problem.m * problem.n * 4e-6 * (parts > 1 and not in_cluster),
        "late start": float(crowded),
        "next kernel waits": min(1, max(0, 2 * total / room - 1)),
        "no early reads": float(spec.blocks == 1),
        "unread": (1 - ring_share) * min(megabytes, 10) / 10,
        "placement": arithmetic * (spec.blocks > load and load * 2 != spec.blocks),
        "large ring": min(spec.stages, steps) * spec.stage_bytes * resident * 1e-5,
        "large stage": spec.stage_bytes * 1e-4,
    }


def cost(spec: KernelSpec, parts: int, problem: Problem) -> float:
    rates = RATES[family(spec, problem)]
    times = {name: amount * rates.get(name, 0.0) for name, amount in work(spec, parts, problem).items()}
    limits = [sum(times.pop(name) for name in names) for names in LIMITS]
    return sum(limit**SHARPNESS for limit in limits) ** (1 / SHARPNESS) + sum(times.values())
