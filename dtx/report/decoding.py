"""Converts parsed JSON to msgspec structs, with errors that give the full path of the fault.

msgspec leaves the keys of a dict out of its paths, as in `$.variables[...].shape`. A report has
thousands of entries, so this module fills those keys in.
"""

import ast
import re
from collections.abc import Iterator
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

import msgspec
import yaml

T = TypeVar("T")

_BEFORE_PATH = " - at `$"
_PATH_STEP = re.compile(r"\.(?P<field>\w+)|\[(?P<index>\d+)\]|\[\.\.\.\]")
# A step of a path whose keys are filled in: a field, or a key as Python quotes it.
_NAMED_STEP = re.compile(r"""\.(?P<field>\w+)|\[(?P<key>'(\\.|[^'])*'|"(\\.|[^"])*")\]""")


def decode(data: Any, struct_type: type[T]) -> T:
    """Like `msgspec.convert`. Raises a ValueError that names the cause and its exact location."""
    try:
        return msgspec.convert(data, struct_type)
    except msgspec.ValidationError as error:
        cause, has_path, path = str(error).rpartition(_BEFORE_PATH)
        if not has_path:
            raise ValueError(str(error)) from error
        raise ValueError(f"{cause}{_BEFORE_PATH}{_with_keys(path, data, struct_type)}`") from error


def line_of_fault(error: ValueError, file: Path) -> int | None:
    """The line of the last key on the path that an error names, if there is one."""
    try:
        # JSON is YAML, whose parser keeps positions. It takes no tabs, as a formatter may write.
        node = yaml.compose(file.read_bytes().replace(b"\t", b" "), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        return None
    line = None
    for step in _NAMED_STEP.finditer(str(error).partition(_BEFORE_PATH)[2]):
        name = step["field"] or ast.literal_eval(step["key"])
        members = node.value if isinstance(node, yaml.MappingNode) else []
        for key, value in members:
            if key.value == name:
                line, node = key.start_mark.line + 1, value
    return line


def _with_keys(path: str, data: Any, annotation: Any) -> str:
    """Follows a path through the data and its type, and replaces each `[...]` by the bad key."""
    steps = []
    for step in _PATH_STEP.finditer(path):
        if step["field"]:
            annotation = _field_type(annotation, step["field"])
            data = data[step["field"]]
            steps.append(step[0])
        elif step["index"]:
            annotation = _item_type(annotation, list)
            data = data[int(step["index"])]
            steps.append(step[0])
        else:
            annotation = _item_type(annotation, dict)
            key = next(key for key, entry in data.items() if not _is_valid(entry, annotation))
            data = data[key]
            steps.append(f"[{key!r}]")
    return "".join(steps)


def _is_valid(data: Any, annotation: Any) -> bool:
    try:
        msgspec.convert(data, annotation)
    except msgspec.ValidationError:
        return False
    return True


def _field_type(annotation: Any, json_name: str) -> Any:
    """The type of a field of the struct that an annotation allows."""
    struct_type = next(
        option
        for option in _options(annotation)
        if isinstance(option, type) and issubclass(option, msgspec.Struct)
    )
    fields = msgspec.structs.fields(struct_type)
    return next(field.type for field in fields if field.encode_name == json_name)


def _item_type(annotation: Any, container: type) -> Any:
    """The type of the items of the list, or the values of the dict, that an annotation allows."""
    generic = next(option for option in _options(annotation) if get_origin(option) is container)
    return get_args(generic)[-1]


def _options(annotation: Any) -> Iterator[Any]:
    """The types that an annotation allows, with unions and `Annotated` taken apart."""
    origin = get_origin(annotation)
    if origin is Annotated:
        yield from _options(get_args(annotation)[0])
    elif origin in (Union, UnionType):
        for member in get_args(annotation):
            yield from _options(member)
    else:
        yield annotation
