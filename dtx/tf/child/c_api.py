"""Queries to TensorFlow's C library, which loads in a tenth of the time of the Python package."""

import ctypes


class _Buffer(ctypes.Structure):
    """The leading fields of the C API's TF_Buffer."""

    _fields_ = (("data", ctypes.c_void_p), ("length", ctypes.c_size_t))


def op_list(library: str) -> bytes:
    """The serialized OpList of the ops that the shared library at this path registers."""
    get_all_ops = ctypes.CDLL(library).TF_GetAllOpList
    get_all_ops.restype = ctypes.POINTER(_Buffer)
    buffer = get_all_ops().contents
    return ctypes.string_at(buffer.data, buffer.length)
