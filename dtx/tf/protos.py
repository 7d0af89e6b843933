"""TensorFlow's protobuf messages, loaded without importing TensorFlow, which takes seconds."""

import importlib
import importlib.util
import sys
import types
from typing import Any

from dtx.errors import RunError

_MODULES = {
    "compiler.xla": ("xla_data",),
    "core.framework": ("attr_value", "function", "graph", "kernel_def", "op_def", "tensor"),
    "core.protobuf": (
        "config",
        "fingerprint",
        "meta_graph",
        "saved_model",
        "tensor_bundle",
        "trackable_object_graph",
    ),
}


def tensorflow_folder() -> str:
    """Where the TensorFlow package is installed."""
    found = importlib.util.find_spec("tensorflow")
    if found is None or not found.submodule_search_locations:
        raise RunError("TensorFlow is not installed. Install it with: pip install tensorflow")
    return next(path for path in found.submodule_search_locations if path.endswith("tensorflow"))


def _import_all() -> dict[str, Any]:
    places = ((package, name) for package, names in _MODULES.items() for name in names)
    return {
        name: importlib.import_module(f"tensorflow.{package}.{name}_pb2")
        for package, name in places
    }


def _load() -> dict[str, Any]:
    if "tensorflow" in sys.modules:
        return _import_all()
    # An empty stand-in package keeps the real __init__ from running. It is withdrawn afterwards, so
    # that a later `import tensorflow` starts afresh. Hand messages to TensorFlow as bytes.
    stand_in = types.ModuleType("tensorflow")
    stand_in.__path__ = [tensorflow_folder()]
    sys.modules["tensorflow"] = stand_in
    try:
        return _import_all()
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "tensorflow"]:
            del sys.modules[name]


_loaded = _load()
AttrValue: Any = _loaded["attr_value"].AttrValue
ConfigProto: Any = _loaded["config"].ConfigProto
FunctionDef: Any = _loaded["function"].FunctionDef
GraphDef: Any = _loaded["graph"].GraphDef
KernelList: Any = _loaded["kernel_def"].KernelList
OpList: Any = _loaded["op_def"].OpList
TensorProto: Any = _loaded["tensor"].TensorProto
MetaGraphDef: Any = _loaded["meta_graph"].MetaGraphDef
AssetFileDef: Any = _loaded["meta_graph"].AssetFileDef
SignatureDef: Any = _loaded["meta_graph"].SignatureDef
FingerprintDef: Any = _loaded["fingerprint"].FingerprintDef
SavedModel: Any = _loaded["saved_model"].SavedModel
BundleHeaderProto: Any = _loaded["tensor_bundle"].BundleHeaderProto
BundleEntryProto: Any = _loaded["tensor_bundle"].BundleEntryProto
TrackableObjectGraph: Any = _loaded["trackable_object_graph"].TrackableObjectGraph
ConvolutionDimensionNumbers: Any = _loaded["xla_data"].ConvolutionDimensionNumbers
DotDimensionNumbers: Any = _loaded["xla_data"].DotDimensionNumbers
GatherDimensionNumbers: Any = _loaded["xla_data"].GatherDimensionNumbers
PrecisionConfig: Any = _loaded["xla_data"].PrecisionConfig
ScatterDimensionNumbers: Any = _loaded["xla_data"].ScatterDimensionNumbers
