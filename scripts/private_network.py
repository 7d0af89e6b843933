"""Runs a command in a network namespace of its own, which has only a loopback interface.

TensorFlow's workers listen on every interface, so tests and benchmarks start them only there.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

_UNSHARE = ["unshare", "--map-root-user", "--net"]
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def command_prefix() -> list[str] | None:
    """The words to put before a command. None if this machine cannot make a namespace."""
    if not shutil.which("unshare"):
        return None
    if subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        return None
    return [*_UNSHARE, sys.executable, "-P", __file__]


if __name__ == "__main__":
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    os.execvp(sys.argv[1], sys.argv[1:])
