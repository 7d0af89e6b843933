"""JAX functions as TensorFlow ones that hold one XlaCallModule."""

import jax
from jax.experimental import jax2tf

from tests.support.harness import Case

jax.config.update("jax_num_cpu_devices", 4)  # for exports that state shardings


def converted(function, nominal=None, **options):
    """Dynamic sizes that are equal in the `nominal` shapes share a symbol. Others do not."""

    def call(*tensors):
        sizes = nominal or [
            [f"{at}_{dim}" for dim in range(len(each.shape))] for at, each in enumerate(tensors)
        ]
        shapes = [
            ",".join(
                "_" if known is not None else f"n{size}"
                for known, size in zip(each.shape, shape, strict=True)
            )
            for each, shape in zip(tensors, sizes, strict=True)
        ]
        return jax2tf.convert(function, polymorphic_shapes=shapes, with_gradient=False, **options)(
            *tensors
        )

    return call


def case(name, splits, function, *inputs, dynamic=True):
    return Case(
        name,
        splits,
        converted(function, [each.shape for each in inputs]),
        list(inputs),
        dynamic=dynamic,
    )
