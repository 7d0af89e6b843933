"""A custom op, built on TensorFlow's C API. Only child processes load it, so no test sees it."""

import shutil
import subprocess
import sys

import pytest
import tensorflow as tf

SOURCE = """
#include "tensorflow/c/kernels.h"
#include "tensorflow/c/ops.h"

static void compute(void*, TF_OpKernelContext* context) {
  TF_Status* status = TF_NewStatus();
  TF_Tensor* x;
  TF_GetInput(context, 0, &x, status);
  int64_t sizes[] = {TF_Dim(x, 0), TF_Dim(x, 1)}, count = sizes[0] * sizes[1];
  TF_Tensor* y = TF_AllocateOutput(context, 0, TF_FLOAT, sizes, 2, TF_TensorByteSize(x), status);
  for (int64_t at = 0; at < count; ++at)
    ((float*)TF_TensorData(y))[at] = ((float*)TF_TensorData(x))[count - 1 - at];
  TF_DeleteTensor(x);
  TF_DeleteTensor(y);
}

static void shape(TF_ShapeInferenceContext* context, TF_Status* status) {
  TF_ShapeHandle* given = TF_NewShapeHandle();
  TF_ShapeInferenceContextGetInput(context, 0, given, status);
  TF_ShapeInferenceContextSetOutput(context, 0, given, status);
}

__attribute__((constructor)) static void start() {
  TF_Status* status = TF_NewStatus();
  TF_OpDefinitionBuilder* op = TF_NewOpDefinitionBuilder("Backwards");
  TF_OpDefinitionBuilderAddInput(op, "x: float");
  TF_OpDefinitionBuilderAddOutput(op, "y: float");
  TF_OpDefinitionBuilderSetShapeInferenceFunction(op, shape);
  TF_RegisterOpDefinition(op, status);
  TF_RegisterKernelBuilder(
      "Backwards", TF_NewKernelBuilder("Backwards", "CPU", nullptr, compute, nullptr), status);
}
"""
EXPORT = """
import tensorflow as tf
from backwards_op import library
module = tf.Module()
module.serve = tf.function(
    lambda x: {"y": tf.tanh(library.backwards(x * 2))}, [tf.TensorSpec([None, 3], name="x")]
)
tf.saved_model.save(module, "model", signatures=module.serve)
tf.io.write_graph(module.serve.get_concrete_function().graph, ".", "bare.pb", as_text=False)
"""


def build(folder):
    """Writes backwards.so, the module backwards_op that loads it, `model` and `bare.pb`."""
    if not shutil.which("c++"):
        pytest.skip("this machine has no C++ compiler")
    flags = [*tf.sysconfig.get_compile_flags(), *tf.sysconfig.get_link_flags()]
    subprocess.run(
        ["c++", "-shared", "-fPIC", "-xc++", "-", "-obackwards.so", *flags],
        input=SOURCE.encode(),
        cwd=folder,
        check=True,
    )
    loading = f"print('loading'); library = tf.load_op_library({str(folder / 'backwards.so')!r})"
    (folder / "backwards_op.py").write_text(f"import tensorflow as tf\n{loading}\n")
    subprocess.run([sys.executable, "-c", EXPORT], cwd=folder, check=True, capture_output=True)
    return folder
