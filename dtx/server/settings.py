"""What the user chooses about a server, and where the server reports."""

import ssl
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dtx.errors import InputError
from dtx.runtime.cluster import Workers
from dtx.text import size_text

_MAX_MESSAGE_BYTES = (1 << 31) - 1  # protobuf's own limit


class Log(NamedTuple):
    tell: Callable[[str], None]
    warn: Callable[[str], None]


class Certificate(NamedTuple):
    """The PEM files for TLS."""

    chain: Path
    key: Path

    def check(self) -> None:
        """Raise InputError unless the files hold a certificate and its key."""
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(*self, password=b"")
        except OSError as error:
            raise InputError(
                f"cannot use the certificate {self.chain} with the key {self.key}: "
                f"{error.strerror}",
                "Both must be PEM files that belong together, and the key must have no password.",
            ) from error


@dataclass(frozen=True, kw_only=True)
class Settings:
    base: Path  # an expanded model, or a folder of numbered ones
    model_name: str
    host: str
    grpc_port: int
    rest_port: int
    certificate: Certificate | None
    max_request_bytes: int
    max_queue: int  # requests that have arrived and are not answered yet
    concurrent_calls: int
    max_batch_rows: int | None  # None for no batching
    batch_wait_seconds: float
    allow_unsafe_ops: bool
    workers: Workers

    def check(self) -> None:
        """Raise InputError for a faulty choice."""
        if (
            not self.model_name
            or not self.model_name.isprintable()
            or set("/:") & {*self.model_name}
        ):
            raise InputError(
                f"{self.model_name!r} cannot be a model's name in a URL. "
                "Give one without / or : with --model-name."
            )
        if self.grpc_port == self.rest_port != 0:
            raise InputError("--port and --rest-api-port must differ")
        if not 0 < self.max_request_bytes <= _MAX_MESSAGE_BYTES:
            most = size_text(_MAX_MESSAGE_BYTES + 1)
            raise InputError(f"--max-request-size must be above 0 and below {most}")
        if self.certificate:
            self.certificate.check()
        self.workers.check()
