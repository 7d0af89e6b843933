"""Tensors and tf.Example messages in the JSON of TF Serving's REST API.

Python's own parser reads requests, since it takes NaN and Infinity. orjson writes the answers,
since it gives a float32 its shortest digits, straight from an array.
"""

import base64
import json
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray
from tensorflow_serving.apis import input_pb2

from dtx.ir import FLOATS, HALVES, INTEGERS, DType
from dtx.output.folder import NamedSignature
from dtx.runtime.arrays import Arrays
from dtx.server.calls import require_keys
from dtx.server.refusals import BadRequest
from dtx.text import shape_text

_BASE64_KEY = "b64"
_BINARY_SUFFIX = "_bytes"  # An output whose key ends so is written in base64.
_URL_SAFE_TO_STANDARD = str.maketrans("-_", "+/")
_JSON_TYPES = {
    bool: "true or false",
    int: "an integer",
    float: "a decimal number",
    str: "a string",
    dict: "an object",
    list: "lists of unequal lengths, or nested too deeply",
    type(None): "null",
}

# Requests.


def parse_object(body: bytes) -> dict[str, Any]:
    try:
        document = json.loads(body)
    except RecursionError:
        raise BadRequest("the JSON is nested too deeply") from None
    except ValueError as error:
        raise BadRequest(f"the request is not JSON: {error}") from None
    if not isinstance(document, dict):
        raise BadRequest("the request must be a JSON object")
    return document


def read_rows(instances: Any, signature: NamedSignature, required: list[str]) -> Arrays:
    """The inputs in `instances`, which has a value or an object of values for each row."""
    if not isinstance(instances, list) or not instances:
        raise BadRequest("`instances` must be a list with at least one item")
    if not _names_inputs(instances[0]):
        return _read_tensors({_only_input(signature, required): instances}, signature)
    keys = instances[0].keys()
    if not all(isinstance(row, dict) and row.keys() == keys for row in instances):
        raise BadRequest("all items of `instances` must be objects with the same keys")
    return _read_tensors({key: [row[key] for row in instances] for key in keys}, signature)


def read_columns(inputs: Any, signature: NamedSignature, required: list[str]) -> Arrays:
    """The inputs in `inputs`, which is a tensor or an object of tensors."""
    if not _names_inputs(inputs):
        return _read_tensors({_only_input(signature, required): inputs}, signature)
    # TF Serving ignores other keys. That is safe where none can be a misspelt input.
    if inputs.keys() >= signature.inputs.keys():
        inputs = {key: inputs[key] for key in signature.inputs}
    return _read_tensors(inputs, signature)


def _names_inputs(value: Any) -> bool:
    return isinstance(value, dict) and not _is_base64(value)


def _is_base64(value: Any) -> bool:
    return isinstance(value, dict) and len(value) == 1 and isinstance(value.get(_BASE64_KEY), str)


def _only_input(signature: NamedSignature, required: list[str]) -> str:
    keys = required or list(signature.inputs)
    if len(keys) != 1:
        raise BadRequest(
            f"{signature.name} takes {', '.join(keys) or 'no input'}. "
            "Send an object with a key for each."
        )
    return keys[0]


def _read_tensors(values: dict[str, Any], signature: NamedSignature) -> Arrays:
    expected = signature.inputs_by_any_key
    require_keys(list(values), list(expected), "input", signature)
    return {key: _read_tensor(key, value, expected[key].dtype) for key, value in values.items()}


def _read_tensor(key: str, value: Any, dtype: DType) -> NDArray[Any]:
    try:
        elements = np.array(value, object)
    except ValueError:
        raise BadRequest(f"{key} holds {_JSON_TYPES[list]}") from None
    flat = elements.reshape(-1)
    if misfits := set(map(type, flat)) - _json_types_for(key, dtype):
        found = min(_JSON_TYPES[misfit] for misfit in misfits)
        raise BadRequest(f"{key} must be a tensor of {dtype}, and holds {found}")
    if dtype is DType.string:
        return np.array([_read_bytes(key, item) for item in flat], object).reshape(elements.shape)
    return _read_numbers(key, elements, dtype)


def _json_types_for(key: str, dtype: DType) -> set[type]:
    if dtype is DType.string:
        return {str, dict}
    if dtype is DType.bool:
        return {bool}
    if dtype in FLOATS:
        return {int, float}
    if dtype in INTEGERS:
        return {int}
    raise BadRequest(f"{key} is {dtype}, which has no form in JSON. Use gRPC.")


def _read_numbers(key: str, elements: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """Floats are rounded. No number wraps around, or turns into an infinity."""
    try:
        with np.errstate(over="ignore"):
            exact = elements.astype(np.float64) if dtype in FLOATS else elements
            numbers = exact.astype(dtype.numpy)
    except OverflowError:
        fits = False
    else:
        kept = np.isfinite(numbers) == np.isfinite(exact) if dtype in FLOATS else numbers == exact
        fits = bool(np.all(kept))
    if not fits:
        raise BadRequest(f"{key} holds a number that is out of range for {dtype}")
    return numbers


def _read_bytes(key: str, item: Any) -> bytes:
    try:
        if isinstance(item, str):
            return item.encode()
        if _is_base64(item):
            # TF Serving needs no padding.
            text = "".join(item[_BASE64_KEY].split()).translate(_URL_SAFE_TO_STANDARD).rstrip("=")
            return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError as error:
        raise BadRequest(f"{key} holds a string that cannot be decoded: {error}") from None
    raise BadRequest(f'{key} holds an object other than {{"{_BASE64_KEY}": STRING}}')


def read_examples(document: dict[str, Any]) -> Any:
    """The `examples` and the `context` of a request, as an Input message."""
    examples = document.get("examples")
    if not isinstance(examples, list):
        raise BadRequest("the request must have a list of objects under `examples`")
    message = input_pb2.Input()
    listed = message.example_list_with_context
    _read_example(document.get("context", {}), listed.context)
    for features in examples:
        _read_example(features, listed.examples.add())
    return message


def _read_example(features: Any, example: Any) -> None:
    if not isinstance(features, dict):
        raise BadRequest("an example or a context must be an object of features")
    for name, value in features.items():
        key = f"the feature {name[:100]!r}"
        items = value if isinstance(value, list) else [value]
        types = set(map(type, items))
        feature = example.features.feature[_read_bytes(key, name).decode()]
        if not items:
            continue
        if types <= {int, bool}:
            feature.int64_list.value.extend(_read_tensor(key, [*map(int, items)], DType.int64))
        elif types <= {int, float}:
            feature.float_list.value.extend(_read_tensor(key, items, DType.float32))
        elif types <= {str, dict}:
            feature.bytes_list.value.extend(_read_bytes(key, item) for item in items)
        else:
            raise BadRequest(f"{key} must be a number, a string, or a flat list of one of them")


# Answers.


def dumps(document: object) -> bytes:
    """The JSON of a document, in which tensors have passed through `tensor`."""
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)


def as_columns(outputs: Arrays) -> object:
    tensors = {key: tensor(array, key) for key, array in outputs.items()}
    return tensors if len(tensors) != 1 else next(iter(tensors.values()))


def as_rows(outputs: Arrays) -> object:
    lengths = {array.shape[:1] for array in outputs.values()}
    if len(lengths) != 1 or () in lengths:
        shapes = [f"{key} {shape_text(array.shape)}" for key, array in outputs.items()]
        raise BadRequest(
            "the outputs have no first dimension in common, so they have no form as rows. "
            f"Send `inputs` in place of `instances`. They are: {', '.join(shapes)}."
        )
    if len(outputs) == 1:
        return as_columns(outputs)
    ((rows,),) = lengths
    return [
        {key: tensor(array[row, ...], key) for key, array in outputs.items()} for row in range(rows)
    ]


def as_pairs(labels: NDArray[Any], scores: NDArray[Any]) -> object:
    """For each row, a list of [label, score]."""
    rows, columns = labels.shape
    return [
        [[tensor(labels[row, at, ...]), tensor(scores[row, at, ...])] for at in range(columns)]
        for row in range(rows)
    ]


def tensor(array: NDArray[Any], key: str = "") -> object:
    """What `dumps` writes as the nested lists of an array, or as its only element."""
    if array.dtype.hasobject:
        is_binary = key.endswith(_BINARY_SUFFIX)
        strings = [_string(item, is_binary) for item in array.reshape(-1)]
        return np.array(strings, object).reshape(array.shape).tolist()
    if array.dtype.name in (half.name for half in HALVES):
        array = array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        raise BadRequest(f"the output {key} is {array.dtype}, which has no form in JSON. Use gRPC.")
    if not np.isfinite(array).all():  # orjson would write null.
        return orjson.Fragment(json.dumps(array.tolist()))
    return np.ascontiguousarray(array) if array.ndim else array[()]


def _string(item: bytes, is_binary: bool) -> object:
    """Bytes that are no UTF-8 go in base64 under any key, since JSON could not hold them."""
    if not is_binary:
        try:
            return item.decode()
        except UnicodeDecodeError:
            pass
    return {_BASE64_KEY: base64.b64encode(item).decode()}
