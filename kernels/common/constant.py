"""The base class of the records that are compiled into a kernel."""

import dataclasses
import functools
from typing import Any, dataclass_transform

#: It grows with the number of distinct kernels that were considered, and not with sizes.
_instances: dict[tuple[Any, ...], Any] = {}


class _Interning(type):
    @functools.lru_cache(maxsize=4096)  # noqa: B019 (Classes live as long as the process.)
    def __call__(cls, *fields: Any, **named: Any) -> Any:
        instance = super().__call__(*fields, **named)
        return _instances.setdefault((cls, *vars(instance).values()), instance)


@dataclass_transform(frozen_default=True)
class Constant(metaclass=_Interning):
    """A frozen dataclass with one object for each value.

    A plan for a new size makes, compares and hashes dozens of them. By identity, that runs no
    Python code.
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False)(cls)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(vars(self).values())
