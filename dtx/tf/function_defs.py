"""Helpers that write the arguments and the results of a FunctionDef."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from dtx.ir import DType
from dtx.tf.ops.catalog import OpInfo


class Edge(NamedTuple):
    """A tensor in a FunctionDef. Its name is an argument's, or has the form `node:output:index`."""

    dtype: DType
    name: str


def argument_name(position: int) -> str:
    return f"arg_{position}"


def add_arguments(function: Any, dtypes: Iterable[DType]) -> None:
    for position, dtype in enumerate(dtypes):
        function.signature.input_arg.add(name=argument_name(position), type=dtype.value)


def add_results(function: Any, results: Iterable[Edge]) -> None:
    for position, result in enumerate(results):
        name = f"result_{position}"
        function.signature.output_arg.add(name=name, type=result.dtype.value)
        function.ret[name] = result.name


def result_names(node_name: str, op: OpInfo, attrs: dict[str, Any]) -> list[str]:
    """The names by which a FunctionDef refers to each of a node's results."""
    return [f"{node_name}:{output}" for output, _ in op.results(op.defaults | attrs)]
