"""TensorFlow's protobuf classes, loaded without importing TensorFlow, which takes seconds.

TensorFlow may not accept these classes as its own, so pass messages to it as bytes.
"""

import importlib
import importlib.util
import sys
import types
from typing import Any

from dtx.errors import RunError

_PROTO_MODULES = {
    "compiler.xla": ("xla_data",),
    "core.framework": ("attr_value", "function", "graph", "kernel_def", "op_def", "tensor"),
    "core.protobuf": (
        "config",
        "fingerprint",
        "meta_graph",
        "saved_model",
        "struct",
        "tensor_bundle",
        "trackable_object_graph",
    ),
}


def tensorflow_folder() -> str:
    """Where the TensorFlow package is installed."""
    spec = importlib.util.find_spec("tensorflow")
    if spec is None or not spec.submodule_search_locations:
        raise RunError("TensorFlow is not installed. Install it with: pip install tensorflow")
    return next(path for path in spec.submodule_search_locations if path.endswith("tensorflow"))


def _import_proto_modules() -> dict[str, Any]:
    modules = {}
    for package, names in _PROTO_MODULES.items():
        for name in names:
            modules[name] = importlib.import_module(f"tensorflow.{package}.{name}_pb2")
    return modules


def _import_without_tensorflow() -> dict[str, Any]:
    """Imports the generated modules without running the `__init__` of the package around them."""
    if "tensorflow" in sys.modules:
        return _import_proto_modules()
    # An empty package takes the real one's place. It is removed afterwards, so that a later
    # `import tensorflow` starts afresh.
    empty_package = types.ModuleType("tensorflow")
    empty_package.__path__ = [tensorflow_folder()]
    sys.modules["tensorflow"] = empty_package
    try:
        return _import_proto_modules()
    finally:
        imported = [name for name in sys.modules if name.partition(".")[0] == "tensorflow"]
        for name in imported:
            del sys.modules[name]


_modules = _import_without_tensorflow()
AttrValue: Any = _modules["attr_value"].AttrValue
ConfigProto: Any = _modules["config"].ConfigProto
FunctionDef: Any = _modules["function"].FunctionDef
GraphDef: Any = _modules["graph"].GraphDef
KernelList: Any = _modules["kernel_def"].KernelList
OpList: Any = _modules["op_def"].OpList
TensorProto: Any = _modules["tensor"].TensorProto
MetaGraphDef: Any = _modules["meta_graph"].MetaGraphDef
AssetFileDef: Any = _modules["meta_graph"].AssetFileDef
SignatureDef: Any = _modules["meta_graph"].SignatureDef
FingerprintDef: Any = _modules["fingerprint"].FingerprintDef
SavedModel: Any = _modules["saved_model"].SavedModel
StructuredValue: Any = _modules["struct"].StructuredValue
BundleHeaderProto: Any = _modules["tensor_bundle"].BundleHeaderProto
BundleEntryProto: Any = _modules["tensor_bundle"].BundleEntryProto
TrackableObjectGraph: Any = _modules["trackable_object_graph"].TrackableObjectGraph
ConvolutionDimensionNumbers: Any = _modules["xla_data"].ConvolutionDimensionNumbers
DotDimensionNumbers: Any = _modules["xla_data"].DotDimensionNumbers
GatherDimensionNumbers: Any = _modules["xla_data"].GatherDimensionNumbers
PrecisionConfig: Any = _modules["xla_data"].PrecisionConfig
ScatterDimensionNumbers: Any = _modules["xla_data"].ScatterDimensionNumbers
