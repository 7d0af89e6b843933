"""The command `dtx calibrate`, which measures the rates that estimates of time rest on."""

from pathlib import Path
from typing import Annotated

from typer import Option

from dtx import bounds
from dtx.cli import console, options
from dtx.errors import InputError


@options.grouped()
def calibrate(
    out: Annotated[
        Path | None,
        Option("--out", "-o", metavar="FILE", help="The file to write. Default: print it."),
    ] = None,
    force: Annotated[
        bool, Option("--force", help="If FILE is not as dtx calibrate wrote it, rename it first.")
    ] = False,
    device_type: Annotated[
        options.DeviceType, Option(help="The kind of device to measure.")
    ] = options.DeviceType.cpu,
    *,
    where: options.Running,
) -> None:
    """Measure the devices and their links, and write a file for --machine.

    It takes less than a minute. Run it while the machine has no other work.
    """
    from dtx.machine.writing import machine_text
    from dtx.output.guard import FileDestination
    from dtx.seal import sealed

    if where.workers is not None and not 1 <= where.workers <= bounds.MAX_DEVICES // 2:
        raise InputError(f"--workers must be from 1 to {bounds.MAX_DEVICES // 2:,}")
    workers = where.to_workers()
    workers.check()
    destination = FileDestination(out, force=force) if out else None
    if destination:
        destination.check_early()
    with console.progress() as progress:
        from dtx.calibration import calibrating

        text = machine_text(*calibrating.calibrate(workers, device_type.value, progress))
    if destination:
        console.warn(*destination.write(sealed(text.encode())))
        console.show(f"Wrote {out}. Pass it to dtx plan or dtx expand as --machine {out}.")
    else:
        console.show_document(text)
