"""The rates and sizes of the hardware, and the YAML file that holds them.

`dtx.calibration` measures them, and `dtx.planning.cost` estimates times from them.
"""

from dtx.machine.model import ROUND_FIGURES, Link, Machine, OpKind, Rates
from dtx.machine.parser import read_machine

__all__ = ["ROUND_FIGURES", "Link", "Machine", "OpKind", "Rates", "read_machine"]
