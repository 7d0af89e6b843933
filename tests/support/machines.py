"""Machines with rates that are easy to reckon with."""

import math
from dataclasses import replace

from dtx.ir import DType
from dtx.machine import Link, Machine, OpKind, Rates
from dtx.planning.topology import Topology

TWO_WORKERS = """\
device_type: cpu
processes: 2
memory: 1 GiB
memory_bandwidth: 10 GB/s
op_floor: 2 us
arithmetic:
  product: {float32: 100 GFLOP/s, bfloat16: 200 GFLOP/s}
  elementwise: 2 GFLOP/s
links:
  client: {latency: 700 us, bandwidth: 500 MB/s}
  within_process: {latency: 5 us}
  0-1: {latency: 300 us, bandwidth: 1 GB/s, overlap: 0.1}
"""


def products_at(rate, half_rate_rows=0):
    """Other arithmetic is free."""
    rates = {OpKind.PRODUCT: {DType.float32: rate}, OpKind.ELEMENTWISE: {DType.float32: math.inf}}
    return Rates(rates, half_rate_rows)


def topology(processes=1, compile="auto", **fields):
    """Unless `fields` say otherwise, only products take time, at a million FLOPs a second."""
    machine = Machine(products_at(1e6), memory_bandwidth=math.inf, within_process=Link(0))
    return Topology(compile=compile, machine=replace(machine, processes=processes, **fields))
