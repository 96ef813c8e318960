"""Single instructions that the DSL has no wrapper for. Shared-memory addresses are 32-bit integers."""

from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Int32, Int64
from cutlass._mlir.dialects import llvm

_CONSTRAINTS = {Int32: "r", Int64: "l", Float32: "f"}


def asm(text: str, results: Sequence[Any], *operands: Any, ordered: bool = False) -> list[Any]:
    """Inline PTX, with `$0...` naming the results and then the operands. Python ints are 32-bit words.

    An `ordered` instruction keeps its place among memory accesses and other ordered instructions.
    """
    values = [Int32((x + (1 << 31)) % (1 << 32) - (1 << 31)) if isinstance(x, int) else x for x in operands]
    constraints = ["=" + _CONSTRAINTS[kind] for kind in results] + [_CONSTRAINTS[type(x)] for x in values]
    types = [kind.mlir_type for kind in results]
    output = llvm.inline_asm(
        llvm.StructType.get_literal(types) if len(types) > 1 else types[0] if types else None,
        [x.ir_value() for x in values],
        text,
        ",".join(constraints + ["~{memory}"] * ordered),
        has_side_effects=ordered,
    )
    if len(results) > 1:
        return [kind(llvm.extractvalue(kind.mlir_type, output, [i])) for i, kind in enumerate(results)]
    return [kind(output) for kind in results]


def _vector(count: int) -> str:
    return f".v{count}" if count > 1 else ""


def _registers(count: int, first: int = 0) -> str:
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def pinned(value: Any) -> Any:
    """Computed here, where the compiler might put it after a wait or inside a loop that follows."""
    return asm(f"mov.b{value.width} $0, $1;", [type(value)], value, ordered=True)[0]


def and_or(word: Int32, mask: int, bits: int) -> Int32:
    """`word & mask | bits` in one instruction."""
    return asm("lop3.b32 $0, $1, $2, $3, 0xEA;", [Int32], word, mask, bits)[0]


def shift_right(word: Int32, count: int) -> Int32:
    return asm("shr.u32 $0, $1, $2;", [Int32], word, count)[0] if count else word


def permute_bytes(word: Int32, selector: int) -> Int32:
    """Each nibble of `selector` picks a byte of `word`; 4 picks zero."""
    return asm("prmt.b32 $0, $1, 0, $2;", [Int32], word, selector)[0]


def load_shared(address: Int32, count: int) -> list[Int32]:
    """1, 2 or 4 consecutive words."""
    return asm(
        f"ld.shared{_vector(count)}.b32 {_registers(count)}, [${count}];", [Int32] * count, address, ordered=True
    )


def load_shared_halfword(address: Int32) -> Int32:
    return asm("ld.shared.u16 $0, [$1];", [Int32], address, ordered=True)[0]


def peer_address(address: Int32, rank: Int32) -> Int32:
    """Where the block of this rank in the cluster keeps what this block keeps at `address`."""
    return asm("mapa.shared::cluster.u32 $0, $1, $2;", [Int32], address, rank)[0]


def load_peer(address: Int32) -> Int32:
    """A word from a `peer_address`."""
    return asm("ld.shared::cluster.b32 $0, [$1];", [Int32], address, ordered=True)[0]


def send_to_peer(rank: Int32, address: Int32, values: Sequence[Float32], barrier: Int32, wanted: Any) -> None:
    """1, 2 or 4 floats go to that block's `address`, and count towards the bytes that its `barrier` expects."""
    store = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes{_vector(len(values))}.f32"
    text = f"{{ .reg .pred p; setp.ne.b32 p, $2, 0; @p {store} [$0], {_registers(len(values), 3)}, [$1]; }}"
    asm(text, [], peer_address(address, rank), peer_address(barrier, rank), Int32(wanted), *values, ordered=True)


def prefetch(address: Int64) -> None:
    asm("prefetch.global.L1 [$0];", [], address, ordered=True)


def prefetch_to_l2(address: Int64, size: Int32, wanted: Any) -> None:
    """A multiple of 16 aligned bytes, from sm_90 on."""
    text = "{ .reg .pred p; setp.ne.b32 p, $1, 0; @p cp.async.bulk.prefetch.L2.global [$0], $2; }"
    asm(text, [], address, Int32(wanted), size, ordered=True)


def load_matrices(address: Int32, transpose: bool, count: int = 4) -> list[Int32]:
    """`ldmatrix`: matrices of eight 16-byte rows. Lane l gives the address of row l % 8 of matrix l // 8."""
    text = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transpose}.shared.b16 {_registers(count)}, [${count}];"
    return asm(text, [Int32] * count, address, ordered=True)


def store_matrices(address: Int32, words: Sequence[Int32], transpose: bool) -> None:
    """`stmatrix`, the inverse of `load_matrices`."""
    text = (
        f"stmatrix.sync.aligned.m8n8.x{len(words)}{'.trans' * transpose}.shared.b16 [$0], {_registers(len(words), 1)};"
    )
    asm(text, [], address, *words, ordered=True)


def copy_async(shared: Int32, source: Int64, valid_bytes: Int32) -> None:
    """`cp.async` of 16 bytes, of which all after the first `valid_bytes` become zero and are not read."""
    asm("cp.async.cg.shared.global.L2::128B [$0], [$1], 16, $2;", [], shared, source, valid_bytes, ordered=True)


def copy_word_async(shared: Int32, source: Int64) -> None:
    asm("cp.async.ca.shared.global [$0], [$1], 4;", [], shared, source, ordered=True)


def publish_shared_to_cluster() -> None:
    """A cluster barrier that orders shared memory only, which spares it the wait for global memory."""
    text = (
        "fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed.aligned; "
        "barrier.cluster.wait.aligned;"
    )
    asm(text, [], ordered=True)


def mma_int8(operands: Sequence[Int32]) -> list[Int32]:
    """The words of FragA, FragB and FragC give the new FragC."""
    registers = ", ".join((_registers(4), _registers(4, 4), _registers(2, 8), _registers(4, 10)))
    return asm(f"mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {registers};", [Int32] * 4, *operands, ordered=True)


def exit_if(condition: Any) -> None:
    asm("{ .reg .pred p; setp.ne.b32 p, $0, 0; @p exit; }", [], Int32(condition), ordered=True)


def round_to_tf32(word: Int32) -> Int32:
    return asm("cvt.rna.tf32.f32 $0, $1;", [Int32], word.bitcast(Float32))[0]


def reciprocal(x: Float32) -> Float32:
    """To one unit in the last place, and exact for powers of two."""
    return asm("rcp.approx.ftz.f32 $0, $1;", [Float32], x)[0]


def exp2(x: Float32) -> Float32:
    """To two units in the last place."""
    return asm("ex2.approx.ftz.f32 $0, $1;", [Float32], x)[0]
