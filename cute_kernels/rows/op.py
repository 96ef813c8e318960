"""What all row and elementwise ops share: checks, a plan for each set of shapes, and the way through torch."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from cute_kernels.rows.planner import Planner
from cute_kernels.runtime import checks
from cute_kernels.runtime.dispatch import library, refuse_lost_gradients, torch_must_see
from cute_kernels.runtime.hardware import Gpu, find_gpu
from cute_kernels.runtime.launch import Launch, allocate, current_device, run_here
from cute_kernels.runtime.memo import Memo
from cute_kernels.runtime.signature import Number, Scalar
from cute_kernels.runtime.views import View

_VALUES, _grad_enabled = frozenset((float, int, bool, type(None))), torch.is_grad_enabled
_PYTHON_TYPES: dict[str, tuple[Any, str]] = {
    "float": (numbers.Real | torch.SymFloat, "float"),
    "int": (numbers.Integral, "int"),
    "int?": (numbers.Integral | None, "int or None"),
    "bool": (int, "bool"),
    "str": (str, "str"),
}


@dataclass(frozen=True)
class Plan:
    """A call's values are its operands, its results, its scratch memory and the addresses that `offsets` derive."""

    inputs: dict[str, View]
    results: tuple[View, ...]
    launches: tuple[Launch, ...]
    offsets: tuple[tuple[int, int], ...]
    scratch: int  # bytes
    guards: tuple[tuple[int, int, bool], ...]  # each input's slot and span, and whether `out` may be exactly it


plans: Memo[Plan] = Memo()
registered: dict[str, Op] = {}


def _on_meta(x: Any) -> Any:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") if isinstance(x, Tensor) else x


def _stand_in(slot: int, x: Any) -> Any:
    if isinstance(x, Tensor):
        return View.of(slot, x)
    return x if x is None else Number(slot, Scalar.VARYING_LONG if isinstance(x, numbers.Integral) else Scalar.FLOAT)


class Op:
    """An op takes operands, which are tensors and numbers that change from call to call, and then options."""

    name: str
    signature: ClassVar[str]  # as in a torch schema
    dtypes: ClassVar[dict[str, Collection[torch.dtype]]] = {}  # of the tensors that are not floats
    operand_count: ClassVar[int]

    def results(self, *arguments: Any) -> list[Tensor]:
        """Checks shapes and values, and makes empty results. Tensors are meta or fake; sizes may be symbolic."""
        raise NotImplementedError

    def plan(self, planner: Planner, outputs: list[View], *arguments: Any) -> None:
        """Operands arrive as views and `Number`s. At least one output has elements."""
        raise NotImplementedError

    def save(self, ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        ctx.operands = [_gradient_type(x) for x in inputs]

    def backward(self, ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
        grad = next(grad for grad in grads if grad is not None)
        return tuple(_refused(grad, self.name, kind) for kind in ctx.operands)

    def parameters(self, count: int) -> list[list[str]]:
        """Each argument's type and name."""
        return [parameter.split() for parameter in self.signature.split(", ")]

    def named(self, operands: Sequence[Any], out: Any) -> dict[str, Any]:
        names = [name for _, name in self.parameters(len(operands))]
        pairs = [*zip(names, operands, strict=False), ("out", out)]
        return {name: value for name, value in pairs if isinstance(value, Tensor)}

    def in_place(self, names: Collection[str]) -> Collection[str]:
        """The operands that `out` may be."""
        return ("x",)

    def check_types(self, arguments: Sequence[Any], out: Any) -> None:
        for (kind, name), value in zip(self.parameters(len(arguments)), arguments, strict=True):
            if kind == "Tensor" or (kind == "Tensor?" and value is not None):
                checks.tensor(name, value, self.dtypes.get(name, checks.FLOATS))
            elif kind in _PYTHON_TYPES and not isinstance(value, _PYTHON_TYPES[kind][0]):
                raise TypeError(f"{name} is a {type(value).__name__}; pass a Python {_PYTHON_TYPES[kind][1]}")
        if out is not None:
            checks.tensor("out", out, checks.FLOATS + checks.INTEGERS)

    def check_out(self, out: Tensor, result: Tensor) -> None:
        checks.dtype("out's dtype", out.dtype, [result.dtype])
        if out.shape != result.shape:
            raise ValueError(f"out has shape {list(out.shape)}; the result has {list(result.shape)}")

    def make_plan(self, gpu: Gpu, operands: Sequence[Any], options: Sequence[Any], out: Tensor | None = None) -> Plan:
        """Reads the tensors' shapes, strides and alignment only, so CPU and meta tensors will do."""
        self.check_types((*operands, *options), out)
        results = self.results(*map(_on_meta, operands), *options)
        if out is not None:
            self.check_out(out, results[0])
        outputs = [
            View.of(slot, result) for slot, result in enumerate(results if out is None else [out], len(operands))
        ]
        checks.distinct_elements("out", outputs[0])
        stand_ins = [_stand_in(slot, x) for slot, x in enumerate(operands)]
        names = [name for _, name in self.parameters(len(operands))]
        inputs = {name: x for name, x in zip(names, stand_ins, strict=False) if isinstance(x, View)}
        planner = Planner(gpu, len(operands) + len(outputs))
        if any(view.span for view in outputs):
            self.plan(planner, outputs, *stand_ins, *options)
        allowed = () if out is None else self.in_place(inputs)
        guards = [(v.slot, v.span, name in allowed and v.same_elements(outputs[0])) for name, v in inputs.items()]
        launches, offsets = tuple(planner.launches), tuple(planner.offsets)
        return Plan(inputs, tuple(outputs), launches, offsets, planner.scratch_bytes, tuple(guards))

    def key(self) -> Hashable:
        """All that a plan depends on, apart from the arguments."""
        return self.name

    def _first_plan(self, operands: tuple[Any, ...], options: tuple[Any, ...], out: Tensor | None) -> Plan:
        """An `out` with no elements takes the result's shape, as it does in torch."""
        self.check_types((*operands, *options), out)
        checks.one_gpu(tensors := self.named(operands, out))
        if out is not None and not out.numel():
            result = self.results(*map(_on_meta, operands), *options)[0]
            if result.shape != out.shape:
                self.check_out(out.new_empty(result.shape, device="meta"), result)
                out.resize_(result.shape)
        return self.make_plan(find_gpu(next(iter(tensors.values())).device), operands, options, out)

    def call(
        self, operands: tuple[Any, ...], options: tuple[Any, ...], out: Any = None, seen: bool = False
    ) -> list[Any]:
        """A look-up, allocations and launches, unless torch must see the call and has not `seen` it yet.

        Each line here counts towards an op's host time.
        """
        if not seen and torch_must_see():
            return self.dispatch(operands, options, out)
        arguments = operands if out is None else (*operands, out)
        shape = operands and getattr(operands[0], "shape", None)
        outline = self.key(), options, shape, out is None, seen, _grad_enabled(), *map(type, arguments)
        if (found := plans.find(outline, arguments)) is None:
            if not seen and torch_must_see(*(x for x in arguments if type(x) not in _VALUES)):
                return self.dispatch(operands, options, out)
            found = plans.keep(outline, arguments, self._first_plan(operands, options, out))
        plan, values, device = found
        if device != current_device():
            with torch.cuda.device(device):
                return self.call(operands, options, out, seen)
        if out is None:
            results = []
            for view in plan.results:
                results.append(result := allocate(view.shape, view.stride, view.dtype))
                values.append(result.data_ptr())
        else:
            results, start = [out], values[-1]
            end = start + plan.results[0].span
            for slot, span, may_be in plan.guards:
                if values[slot] < end and start < values[slot] + span and not (may_be and values[slot] == start):
                    checks.apart(plan.results[0], plan.inputs, values, self.in_place(plan.inputs))
            torch.autograd.graph.increment_version(out)
        if plan.scratch:
            scratch = allocate((plan.scratch,), (1,), torch.uint8)
            values.append(scratch.data_ptr())
        else:
            values.append(0)
        for slot, offset in plan.offsets:
            values.append(values[slot] + offset)
        run_here(self.name, plan.launches, values, device)
        return results

    def through_torch(self, operands: tuple[Any, ...], options: tuple[Any, ...]) -> list[Tensor]:
        return getattr(torch.ops.cute_kernels, self.name)(*operands, *options)

    def dispatch(self, operands: tuple[Any, ...], options: tuple[Any, ...], out: Tensor | None) -> list[Tensor]:
        """A call that autograd, a compiler or a tensor subclass takes part in, or one with unusual types."""
        self.check_types((*operands, *options), out)
        refuse_lost_gradients(self.name, self.named(operands, out), out)
        if out is not None and not torch.compiler.is_compiling():  # refuses what an eager call would
            checks.distinct_elements("out", View(0, out.dtype, tuple(out.shape), out.stride()))
        results = self.through_torch(operands, options)
        if out is None:
            return results
        self.check_out(out, results[0])
        checks.one_device({"the result": results[0], "out": out})
        return [out.copy_(results[0])]

    def from_torch(self, *arguments: Any) -> tuple[Op, tuple[Any, ...], tuple[Any, ...]]:
        """The op, the operands and the options that the registered op's arguments stand for."""
        options = tuple(tuple(x) if isinstance(x, list) else x for x in arguments[self.operand_count :])
        return self, arguments[: self.operand_count], options

    def _run_for_torch(self, *arguments: Any) -> list[Tensor]:
        op, operands, options = self.from_torch(*arguments)
        return op.call(operands, options, seen=True)

    def _fake_for_torch(self, *arguments: Any) -> list[Tensor]:
        op, operands, options = self.from_torch(*arguments)
        return op.results(*operands, *options)

    def register(self) -> Op:
        name = f"cute_kernels::{self.name}"
        library.define(f"{self.name}({self.signature}) -> Tensor[]")
        library.impl(self.name, self._run_for_torch, "CompositeExplicitAutograd")
        torch.library.register_fake(name, self._fake_for_torch, lib=library)
        torch.library.register_autograd(name, self.backward, setup_context=self.save, lib=library)
        registered[name] = self
        return self


def _gradient_type(x: Any) -> Any:
    if isinstance(x, list) and all(isinstance(item, Tensor) for item in x):  # torch counts any empty list, too
        return [_gradient_type(item) for item in x]
    return (x.shape, x.dtype) if isinstance(x, Tensor) and x.requires_grad else None


def _refused(grad: Tensor, op: str, kind: Any) -> Any:
    if isinstance(kind, list):
        return [_refused(grad, op, item) for item in kind]
    return kind and refuse_gradient(grad, op, *kind)


def refuse_gradient(grad: Tensor, op: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Raises when it runs, and not when torch.compile traces a backward pass that may never be asked for."""
    return torch.ops.cute_kernels.refuse_gradient(grad, op, shape, dtype)


def _raise(grad: Tensor, op: str, *_: Any) -> Tensor:
    raise RuntimeError(f"{op} has no gradient; detach its inputs, or use torch's op where a gradient must flow")


library.define("refuse_gradient(Tensor grad, str op, SymInt[] shape, ScalarType dtype) -> Tensor")
library.impl("refuse_gradient", _raise, "CompositeExplicitAutograd")
torch.library.register_fake(
    "cute_kernels::refuse_gradient", lambda grad, _, shape, dtype: grad.new_empty(shape, dtype=dtype), lib=library
)
