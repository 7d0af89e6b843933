"""Tensors and tf.Example messages in the protobufs of TF Serving's gRPC API."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tensorflow_serving.apis import predict_pb2

from dtx.errors import ModelError
from dtx.runtime.arrays import Arrays
from dtx.runtime.quiet import tf
from dtx.server.refusals import BadRequest, TooLarge
from dtx.tf import protos
from dtx.tf.attributes import VALUE_FIELDS, read_dtype, read_tensor
from dtx.tf.checkpoint.encoding import varints

_MAX_RANK = 64  # NumPy's
_LENGTH_DELIMITED = 2  # protobuf's wire type
_OUTPUTS = predict_pb2.PredictResponse.DESCRIPTOR.fields_by_name["outputs"]
_ENTRY = _OUTPUTS.message_type.fields_by_name  # of that map
_TENSOR = _ENTRY["value"].message_type.fields_by_name
# On the wire, the values of these fields are the bytes of a little-endian array.
_FIXED_WIDTH = ("float_val", "double_val", "scomplex_val", "dcomplex_val", "bool_val")

_Chunks = list[bytes | memoryview]


def read_inputs(tensors: Mapping[str, Any], max_bytes: int) -> Arrays:
    """A message may list one value for any number of elements, so the tensors' size counts too."""
    arrays = {}
    total_bytes = 0
    for key, proto in tensors.items():
        try:
            if len(proto.tensor_shape.dim) > _MAX_RANK:
                raise ValueError(f"it has more than {_MAX_RANK} dimensions")
            shape = [dim.size for dim in proto.tensor_shape.dim]
            if proto.tensor_shape.unknown_rank or min(shape, default=0) < 0:
                raise ValueError("its shape must be fully stated")
            repeated_string = proto.string_val[-1] if proto.string_val else b""
            repeats = max(math.prod(shape) - len(proto.string_val), 0)
            total_bytes += math.prod(shape) * read_dtype(proto.dtype).size
            total_bytes += repeats * len(repeated_string)
            if total_bytes > max_bytes:
                raise TooLarge("the input tensors", max_bytes)
            array = read_tensor(proto)
        except (ValueError, OverflowError, ModelError) as error:
            cause = "its dtype is unknown" if isinstance(error, ModelError) else error
            raise BadRequest(f"the input {key[:100]!r} is no valid tensor: {cause}") from None
        if array is None:
            raise BadRequest(f"the input {key[:100]!r} has a type or an encoding that is not read")
        arrays[key] = array
    return arrays


def serialized_examples(message: Any, max_bytes: int) -> list[bytes]:
    """The examples of an Input message. Concatenating one to its context merges the two."""
    with_context = message.example_list_with_context
    context = with_context.context.SerializeToString()
    if len(context) * len(with_context.examples) > max_bytes:
        raise TooLarge("the examples with their context", max_bytes)
    examples = [*message.example_list.examples, *with_context.examples]
    return [context + example.SerializeToString() for example in examples]


def predict_response(model_spec: Any, outputs: Arrays) -> bytes:
    """A serialized PredictResponse.

    Clients of TF Serving read the values from fields such as `float_val`. Protobuf fills those one
    Python number at a time, so the fields around them are written here, with one copy of the bytes.
    """
    chunks: _Chunks = [predict_pb2.PredictResponse(model_spec=model_spec).SerializeToString()]
    for key, array in outputs.items():
        entry = [*_field(_ENTRY["key"], [key.encode()]), *_field(_ENTRY["value"], _tensor(array))]
        chunks += _field(_OUTPUTS, entry)
    return b"".join(chunks)


def _tensor(array: NDArray[Any]) -> _Chunks:
    dtype = tf.as_dtype(array.dtype).as_datatype_enum
    shape = {"dim": [{"size": size} for size in array.shape]}
    proto = protos.TensorProto(dtype=dtype, tensor_shape=shape)
    name = VALUE_FIELDS.get(read_dtype(dtype).name, "tensor_content")
    flat = np.ascontiguousarray(array).reshape(-1)
    if name in (*_FIXED_WIDTH, "tensor_content"):
        return [proto.SerializeToString(), *_field(_TENSOR[name], [flat.view(np.uint8).data])]
    values = flat.view(np.uint16) if name == "half_val" else flat
    getattr(proto, name).extend(values.tolist())
    return [proto.SerializeToString()]


def _field(descriptor: Any, content: _Chunks) -> _Chunks:
    tag = descriptor.number << 3 | _LENGTH_DELIMITED
    return [varints(tag, sum(map(len, content))), *content]
