"""Finds the plan that earlier, like arguments were given. Each line of `find` counts towards an op's host time."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

_MOST_KEYS, _MOST_ALIKE = 8192, 64

Plan = TypeVar("Plan")


def remember(memo: dict[Any, Any], key: Hashable, value: Any) -> Any:
    """A memo that is full starts again, so that ever new shapes cannot fill the host's memory."""
    if len(memo) >= _MOST_KEYS:
        memo.clear()
    memo[key] = value
    return value


def picker(first: int, *others: int) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Gives a sequence even for one slot."""
    return operator.itemgetter(first, *others) if others else operator.itemgetter(slice(first, first + 1))


def _guard(*tensors: Tensor) -> Callable[..., bool]:
    """Whether others match these in shape, strides, dtype, device, layout and need of a gradient."""
    if len(set(map(id, tensors))) < len(tensors):  # one guard refuses a tensor that it is given twice
        guards = [_guard(x) for x in tensors]
        return lambda *others: all(map(operator.call, guards, others))
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # as in compiled code


class _Entry(NamedTuple, Generic[Plan]):
    pick: Callable[[Sequence[Any]], Sequence[Tensor]]  # from the arguments
    matches: Callable[..., bool]
    phases: list[tuple[int, int]]  # each tensor's slot, and its bytes past an aligned address
    plan: Plan
    device: int


class Memo(Generic[Plan]):
    """An `outline` holds the options and which arguments are tensors. One shape in it keeps each list short."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, list[_Entry[Plan]]] = {}

    def find(self, outline: Hashable, arguments: Sequence[Any]) -> tuple[Plan, list[Any], int] | None:
        """The plan, the arguments with addresses in place of tensors, and their device."""
        try:
            entries = self.entries[outline]
        except (KeyError, TypeError):  # the checks will name an option that cannot be hashed
            return None
        for pick, matches, phases, plan, device in entries:
            if matches(*pick(arguments)):
                values = [*arguments]
                for slot, phase in phases:
                    values[slot] = address = values[slot].data_ptr()
                    if address & 15 != phase:
                        break
                else:
                    return plan, values, device
        return None

    def keep(self, outline: Hashable, arguments: Sequence[Any], plan: Plan) -> tuple[Plan, list[Any], int]:
        """Gives what `find` then will."""
        tensors = {slot: x for slot, x in enumerate(arguments) if isinstance(x, Tensor)}
        phases, device = (
            [(slot, x.data_ptr() & 15) for slot, x in tensors.items()],
            arguments[min(tensors)].get_device(),
        )
        entry = _Entry(picker(*tensors), _guard(*tensors.values()), phases, plan, device)
        remember(self.entries, outline, [entry, *self.entries.get(outline, [])[: _MOST_ALIKE - 1]])
        return plan, [x.data_ptr() if isinstance(x, Tensor) else x for x in arguments], device
