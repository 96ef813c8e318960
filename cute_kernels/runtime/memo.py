"""Finds the plan that earlier, like arguments were given. Each line of `find` counts towards an op's host time."""

from __future__ import annotations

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


class _Likeness(NamedTuple):
    """Of one tensor among the arguments."""

    slot: int
    matches: Callable[[Tensor], bool]  # in shape, strides, dtype, device, layout and need of a gradient
    phase: int  # bytes past an aligned address

    @staticmethod
    def of(slot: int, x: Tensor) -> _Likeness:
        # As in torch's compiled code. Its stub lacks the tensors.
        guard = TensorGuards(x, dynamic_dims_sizes=None, dynamic_dims_strides=None)  # type: ignore[misc, arg-type]
        return _Likeness(slot, guard.check, x.data_ptr() & 15)


class Memo(Generic[Plan]):
    """An `outline` holds the options and which arguments are tensors. One shape in it keeps each list short."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, list[tuple[list[_Likeness], Plan, int]]] = {}

    def find(self, outline: Hashable, arguments: Sequence[Any]) -> tuple[Plan, list[Any], int] | None:
        """The plan, the arguments with addresses in place of tensors, and their device."""
        try:
            entries = self.entries[outline]
        except (KeyError, TypeError):  # the checks will name an option that cannot be hashed
            return None
        for likenesses, plan, device in entries:
            values = [*arguments]
            for slot, matches, phase in likenesses:
                if not matches(x := values[slot]) or (address := x.data_ptr()) & 15 != phase:
                    break
                values[slot] = address
            else:
                return plan, values, device
        return None

    def keep(self, outline: Hashable, arguments: Sequence[Any], plan: Plan) -> tuple[Plan, list[Any], int]:
        """Gives what `find` then will."""
        likenesses = [_Likeness.of(slot, x) for slot, x in enumerate(arguments) if isinstance(x, Tensor)]
        device = arguments[likenesses[0].slot].get_device()
        older = self.entries.get(outline, [])[: _MOST_ALIKE - 1]
        remember(self.entries, outline, [(likenesses, plan, device), *older])
        return plan, [x.data_ptr() if isinstance(x, Tensor) else x for x in arguments], device
