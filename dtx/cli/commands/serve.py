"""The command `dtx serve`, which answers TF Serving's APIs for an expanded model."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dtx import defaults
from dtx.cli import console, options
from dtx.collector import collecting_as_usual
from dtx.errors import InputError

_MAX_PORT = 65535


@dataclass
class _Running(options.Running):
    """Requests wait for a silent worker, so a server gives up on it sooner."""

    timeout: options.WorkerTimeout = defaults.SERVED_WORKER_TIMEOUT_SECONDS


@options.grouped()
def serve(
    base: Annotated[
        Path,
        Argument(
            metavar="OUT|BASE",
            help="A folder that dtx expand wrote, or a folder of numbered ones to watch.",
            show_default=False,
        ),
    ],
    model_name: Annotated[
        str | None,
        Option(metavar="NAME", help="The model's name in requests. Default: the folder's name."),
    ] = None,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="The address to listen on. 0.0.0.0 is every interface.")
    ] = "127.0.0.1",
    port: Annotated[
        int, Option(metavar="N", min=0, max=_MAX_PORT, help="gRPC's port. 0 takes a free one.")
    ] = 8500,
    rest_api_port: Annotated[
        int, Option(metavar="N", min=0, max=_MAX_PORT, help="REST's port. 0 takes a free one.")
    ] = 8501,
    tls_cert: Annotated[
        Path | None, Option(metavar="FILE", help="A PEM certificate chain, for TLS on both ports.")
    ] = None,
    tls_key: Annotated[
        Path | None,
        Option(metavar="FILE", help="Its private key. Default: the certificate's own file."),
    ] = None,
    max_request_size: Annotated[
        str, Option(metavar="SIZE", help="Refuse a larger request.")
    ] = "64MiB",
    max_queue: Annotated[
        int, Option(metavar="N", min=1, help="Refuse a request while N others are unanswered.")
    ] = 128,
    concurrent_calls: Annotated[
        int,
        Option(metavar="N", min=1, max=1024, help="Run N calls at once. Each needs its memory."),
    ] = 4,
    max_batch_size: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            help="Join requests into calls of up to N rows, where rows are proved not to mix.",
        ),
    ] = None,
    batch_timeout: Annotated[
        float | None,
        Option(
            metavar="MILLISECONDS",
            min=0,
            max=60_000,
            help="How long a request waits for others to join it. "
            f"Default: {defaults.BATCH_TIMEOUT_MILLISECONDS}.",
        ),
    ] = None,
    allow_unsafe_ops: options.AllowUnsafeOps = False,
    *,
    where: _Running,
    custom_ops: options.CustomOps,
) -> None:
    """Answer TF Serving's REST and gRPC APIs, until stopped."""
    from dtx.runtime.quiet import leave_out_optional_packages
    from dtx.server import serving
    from dtx.server.settings import Certificate, Log, Settings
    from dtx.spec.values import parse_size

    if tls_key and not tls_cert:
        raise InputError("--tls-key needs --tls-cert")
    if batch_timeout is None:
        batch_timeout = defaults.BATCH_TIMEOUT_MILLISECONDS
    elif max_batch_size is None:
        raise InputError("--batch-timeout needs --max-batch-size")
    custom_ops.select()
    settings = Settings(
        base=base,
        model_name=Path(os.path.abspath(base)).name if model_name is None else model_name,
        host=host,
        grpc_port=port,
        rest_port=rest_api_port,
        certificate=Certificate(tls_cert, tls_key or tls_cert) if tls_cert else None,
        max_request_bytes=parse_size(max_request_size),
        max_queue=max_queue,
        concurrent_calls=concurrent_calls,
        max_batch_rows=max_batch_size,
        batch_wait_seconds=batch_timeout / 1000,
        allow_unsafe_ops=allow_unsafe_ops,
        workers=where.to_workers(),
    )
    leave_out_optional_packages()
    with collecting_as_usual():
        serving.serve(settings, Log(console.tell, console.warn))
