"""The requests with which TF Serving warms a model up. Each record is a PredictionLog.

Its messages come in no package that works beside every TensorFlow, so the few fields are read by their numbers.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from dtx.errors import InputError
from dtx.runtime.arrays import Arrays
from dtx.tf import protos
from dtx.tf.attributes import read_tensor
from dtx.tf.records import read_records

WARMUP = Path("assets.extra", "tf_serving_warmup_requests")
_MOST_RECORDS = 1000  # as the server allows
_CLASSIFY, _REGRESS, _MULTI_INFERENCE, _PREDICT = 2, 3, 4, 6  # fields of a PredictionLog


class Warmup(NamedTuple):
    signature: str
    inputs: Arrays | list[bytes]  # by key, or serialized examples


def read_warmups(model: Path) -> list[Warmup]:
    """Raises InputError if the file is damaged."""
    if not (model / WARMUP).is_file():
        return []
    try:
        logs = itertools.islice(read_records(model / WARMUP), _MOST_RECORDS)
        return [request for log in logs for request in _requests(log)]
    except (ValueError, OverflowError, MemoryError, DecodeError) as error:
        raise InputError(f"{model / WARMUP} is damaged: {error}") from error


def _requests(log: bytes) -> Iterator[Warmup]:
    def signature(spec: bytes) -> str:
        return b"".join(_at(spec, 3)).decode() or "serving_default"

    for request in _at(log, _PREDICT, 1):
        entries = ((b"".join(_at(entry, 1)), b"".join(_at(entry, 2))) for entry in _at(request, 2))
        tensors = {
            key.decode(): read_tensor(protos.TensorProto.FromString(tensor))
            for key, tensor in entries
        }
        yield Warmup(
            signature(b"".join(_at(request, 1))),
            {k: v for k, v in tensors.items() if v is not None},
        )
    for kind in (_CLASSIFY, _REGRESS, _MULTI_INFERENCE):
        for request in _at(log, kind, 1):
            context = b"".join(
                _at(request, 2, 2, 2)
            )  # Serialized messages merge when they are joined.
            examples = [
                *_at(request, 2, 1, 1),
                *(context + example for example in _at(request, 2, 2, 1)),
            ]
            specs = _at(request, 1, 1) if kind == _MULTI_INFERENCE else [b"".join(_at(request, 1))]
            yield from (Warmup(signature(spec), examples) for spec in specs)


def _at(message: bytes, number: int, *below: int) -> list[bytes]:
    """The messages or strings at this path of field numbers."""
    fields: Any = UnknownFieldSet(Empty.FromString(message))
    found = [
        field.data
        for field in fields
        if field.field_number == number and isinstance(field.data, bytes)
    ]
    return [inner for each in found for inner in _at(each, *below)] if below else found
