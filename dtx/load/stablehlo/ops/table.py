"""The table of how each kind of op is written, which `movement` and `reductions` fill."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from dtx.load.stablehlo.building import Builder, Held, NotCovered
from dtx.load.stablehlo.reading import Op

Write: TypeAlias = Callable[[Builder, Op], Held | Sequence[Held]]
WRITERS: dict[str, Write] = {}


def writes(kinds: str, computes: bool = False) -> Callable[[Write], Write]:
    """An op that `computes` new elements would not round them to a narrow type, which is held in a wider one."""

    def register(write: Write) -> Write:
        def checked(builder: Builder, op: Op) -> Held | Sequence[Held]:
            if computes and any(result.is_narrow for result in op.results):
                raise NotCovered
            return write(builder, op)

        WRITERS.update(dict.fromkeys(kinds.split(), checked))
        return write

    return register


def as_attr(message: Any) -> str:
    """TensorFlow's XLA ops keep their dimension numbers and precisions serialized."""
    return str(message.SerializeToString().decode("utf-8", "surrogateescape"))


def renamed(numbers: Any, message: Any, **names: str) -> str:
    """MLIR's dimension numbers as XLA's message. `names` has MLIR's name for each field whose name differs."""
    fields = (field.name for field in message.DESCRIPTOR.fields)
    return as_attr(message(**{name: getattr(numbers, names.get(name, name)) for name in fields}))
