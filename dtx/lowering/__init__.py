"""Lowers a Plan to TensorFlow: one graph for each device, all linked into one SavedModel.

`linking.link` runs steps 1 to 5, and is the place to start reading.

1. `device_graphs/` declares the variables and the saver. It then writes each signature's Program
   step by step, as nodes on each device and on the host. On the way it uses:
   - `transport/`, which turns collectives into ordinary edges between devices;
   - `effects/`, which orders reads, writes and failures by control edges and a lock;
   - `compilable.py`, which says whether a step is to be written for XLA.
2. `linking.py` drops the nodes that nothing needs.
3. `micro_batch_order.py` makes each pipeline stage run its micro-batches one at a time.
4. `outlining/` replaces groups of nodes by calls that XLA compiles.
5. `tf_devices.py` assigns each node a TensorFlow device. `outlining/` then replaces further groups
   by calls of functions that the devices share.
6. `export/` writes the linked graph as protobuf messages.

The nodes themselves, and the builder that adds them, are in `dtx.emit`. `dependencies.py` has
helpers that several of these steps use.
"""
