"""The base of the core's immutable types. Frozen dataclasses would nearly double the time to import the package."""

from typing import Any, ClassVar, NoReturn


class Value:
    """Compared, hashed and shown by the fields that `__match_args__` names."""

    __match_args__: ClassVar[tuple[str, ...]]

    def __init__(self, *fields: Any) -> None:
        for name, field in zip(self.__match_args__, fields, strict=True):
            object.__setattr__(self, name, field)

    def _fields(self) -> tuple[Any, ...]:
        return tuple([getattr(self, name) for name in self.__match_args__])

    def __eq__(self, other: Any) -> bool:
        return self._fields() == other._fields() if type(other) is type(self) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._fields())

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in self.__match_args__)
        return f"{type(self).__name__}({fields})"

    def __setattr__(self, name: str, _: Any = None) -> NoReturn:
        raise AttributeError(f"cannot change {name!r}: a {type(self).__name__} is immutable")

    __delattr__ = __setattr__
