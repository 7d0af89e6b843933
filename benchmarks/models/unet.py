"""A U-Net of three levels, with random weights, for images of any size."""

from pathlib import Path

WIDTHS = (32, 64, 64)


def export(folder: Path) -> None:
    from dtx.runtime.quiet import tf

    module = tf.Module()
    module.kernels = []
    first, second, third = WIDTHS
    channels = [(1, first), (first, first), (first, second), (second, second), (second, third)]
    channels += [(third + second, first), (first + first, first), (first, 1)]
    for number, (inputs, outputs) in enumerate(channels):
        values = tf.random.stateless_normal([3, 3, inputs, outputs], [number, 0])
        module.kernels.append(tf.Variable(values / (4.5 * inputs) ** 0.5, name=f"kernel{number}"))

    @tf.function(input_signature=[tf.TensorSpec([None, None, None, 1], name="image")])
    def segment(image):
        kernels = iter(module.kernels)

        def convolve(x):
            return tf.nn.conv2d(x, next(kernels), 1, "SAME")

        x, skipped = image, []
        for _ in range(2):
            skipped.append(tf.nn.relu(convolve(tf.nn.relu(convolve(x)))))
            x = tf.nn.max_pool2d(skipped[-1], 2, 2, "SAME")
        x = tf.nn.relu(convolve(x))
        for skip in reversed(skipped):
            larger = tf.image.resize(x, tf.shape(x)[1:3] * 2, "nearest")
            x = tf.nn.relu(convolve(tf.concat([larger, skip], -1)))
        return {"mask": convolve(x)}

    tf.saved_model.save(module, str(folder), segment)
