"""A machine with GPUs, imitated. What dtx places on GPU:K runs on CPU:K."""

from types import SimpleNamespace

import tensorflow as tf
from tensorflow.python.eager import context

from tests.support.runtime import MLP_SPEC, expand, export_mlp

CARD_MEGABYTES = 12_000
_SETTINGS = (
    "list_physical_devices get_visible_devices get_logical_device_configuration "
    "set_logical_device_configuration"
)
v1 = tf.compat.v1


def gpu_plan(folder):
    """For four GPUs. It is edited from one for CPUs, since not every build lists GPU kernels."""
    out = expand(export_mlp(folder / "model"), folder / "out", MLP_SPEC)
    for file in (out / "saved_model.pb", *out.glob("devices/*.pb")):
        file.write_bytes(file.read_bytes().replace(b"device:CPU:", b"device:GPU:"))
    (out / "report.json").write_text((out / "report.json").read_text().replace('"cpu"', '"gpu"'))
    return out


class FakeMachine:
    """Give tf.config a real TensorFlow context that has `cards`, so that its own rules apply."""

    def __init__(self, monkeypatch, cards):
        self.cards = [
            tf.config.PhysicalDevice(f"/physical_device:GPU:{at}", "GPU") for at in range(cards)
        ]
        self.context = context.Context()
        self.context._physical_devices, self.context._visible_device_list = (
            self.cards,
            list(self.cards),
        )
        self.context._memory_growth_map, self.context._pluggable_devices = (
            dict.fromkeys(self.cards),
            [],
        )
        self.configs = []  # of the sessions that asked for GPUs
        self.placed = set()  # the GPUs that imported graphs named
        self._session, self._import = v1.Session, tf.import_graph_def
        for name in _SETTINGS.split():
            monkeypatch.setattr(tf.config, name, getattr(self.context, name))
        monkeypatch.setattr(v1, "Session", self._open)
        monkeypatch.setattr(tf, "import_graph_def", self._import_on_cpus)

    def megabytes(self):
        """Of the logical GPUs that tf.config holds, card by card."""
        cuts = (self.context.get_logical_device_configuration(card) or [] for card in self.cards)
        return [[part.memory_limit for part in cut] for cut in cuts]

    def _open(self, target="", graph=None, config=None):
        cards, parts = (
            config.device_count["GPU"],
            config.gpu_options.experimental.num_virtual_devices_per_gpu,
        )
        on_cpus = v1.ConfigProto.FromString(config.SerializeToString())
        on_cpus.device_count["GPU"] = 0
        on_cpus.ClearField("gpu_options")
        session = self._session(target, graph, on_cpus)
        if cards:
            self.configs.append(config)
        if parts:
            gpu = SimpleNamespace(
                device_type="GPU", memory_limit_bytes=(CARD_MEGABYTES << 20) // parts
            )
            devices = [*session.list_devices(), *[gpu] * (cards * parts)]
            session.list_devices = lambda: devices
        return session

    def _import_on_cpus(self, graph, name):
        self.placed |= {
            node.device.partition("device:")[2] for node in graph.node if "GPU" in node.device
        }
        self._import(
            graph.FromString(graph.SerializeToString().replace(b"device:GPU:", b"device:CPU:")),
            name=name,
        )
