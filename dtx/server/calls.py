"""Calls of a signature: fitting a request's inputs to it, and joining calls into a batch."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dtx.output.folder import NamedSignature
from dtx.runtime.arrays import Arrays
from dtx.runtime.inputs import as_inputs
from dtx.server.refusals import BadRequest
from dtx.text import listed

REQUEST = "the request"  # as messages name the origin of inputs
_MAX_LISTED_KEYS = 20
_BUCKET_BITS = 3  # so that there are four sizes from each power of two to the next


@dataclass(frozen=True)
class Call:
    signature: NamedSignature
    inputs: Arrays  # all of the signature's
    output_keys: tuple[str, ...]

    @cached_property
    def batched_keys(self) -> list[str]:
        """The inputs whose first dimension `analysis/rows.py` takes to be the batch."""
        inputs = self.signature.inputs
        return [key for key in inputs if (inputs[key].shape or [])[:1] == [None]]

    @cached_property
    def rows(self) -> int | None:
        """The size of its batch, or None if it must run as it is."""
        if self.signature.rows_may_mix is not None:
            return None
        sizes = {len(self.inputs[key]) for key in self.batched_keys}
        return (sizes.pop() or None) if len(sizes) == 1 else None

    @property
    def kind(self) -> Hashable:
        """Calls of one kind that have `rows` may be joined."""
        batched = self.batched_keys
        row_shapes = [self.inputs[key].shape[1:] for key in batched]
        other_values = [
            (array.shape, tuple(array.flat) if array.dtype.hasobject else array.tobytes())
            for key, array in self.inputs.items()
            if key not in batched
        ]
        return (self.signature.name, self.output_keys, *row_shapes, *other_values)


def fitted_call(
    signature: NamedSignature, arrays: Arrays, defaults: Arrays, output_keys: Sequence[str] = ()
) -> Call:
    """A call with these inputs, by default for all outputs. An error names any fault."""
    require_keys(list(arrays), list(signature.inputs_by_any_key), "input", signature)
    require_keys(output_keys, list(signature.outputs), "output", signature)
    if len(set(output_keys)) < len(output_keys):
        raise BadRequest("output_filter names an output twice")
    columns = {key: arrays[key][:, None] for key in flat_columns(signature, arrays)}
    inputs = as_inputs(arrays | columns, signature, REQUEST, lambda: defaults)
    return Call(signature, inputs, tuple(sorted(output_keys or signature.outputs)))


def require_keys(
    given: Sequence[str], known: Sequence[str], noun: str, signature: NamedSignature
) -> None:
    if unknown := set(given).difference(known):
        raise BadRequest(
            f"{signature.name} has no {noun} {min(unknown)[:100]!r}. "
            f"It has: {listed(known, _MAX_LISTED_KEYS) or 'none'}."
        )


def flat_columns(signature: NamedSignature, arrays: Arrays) -> list[str]:
    """The inputs that are given as [N] for [N, 1]. TF Serving's own tutorial sends such."""
    expected = signature.inputs_by_any_key
    return [
        key
        for key, array in arrays.items()
        if array.ndim == 1 and (expected[key].shape or [])[1:] == [1]
    ]


def joined(calls: Sequence[Call], rows: int) -> Call:
    """One call for several of a kind. Copies of the last row pad it to this many rows."""
    first = calls[0]
    inputs = dict(first.inputs)
    for key in first.batched_keys:
        blocks = [call.inputs[key] for call in calls]
        padding = np.repeat(blocks[-1][-1:], rows - sum(map(len, blocks)), axis=0)
        inputs[key] = np.concatenate([*blocks, padding])
    return replace(first, inputs=inputs)


def split_outputs(outputs: Arrays, calls: Sequence[Call]) -> list[Arrays]:
    """Each call's rows of the outputs of `joined`."""
    results = []
    start = 0
    for call in calls:
        stop = start + (call.rows or 0)
        results.append({key: array[start:stop] for key, array in outputs.items()})
        start = stop
    return results


def bucket_for(rows: int) -> int:
    """Round a batch size up by less than a quarter, to one of few sizes."""
    step = 1 << max(rows.bit_length() - _BUCKET_BITS, 0)
    return -(-rows // step) * step
