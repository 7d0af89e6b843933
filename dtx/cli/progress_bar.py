"""Draws the status of long work as one line of a terminal."""

import time

from rich.console import RenderableType
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Column, Table
from rich.text import Text

from dtx.progress import BYTES, Status
from dtx.text import printable

_BAR_WIDTH = 16
_LEAST_SHARE = 0.005  # of the bytes, below which they may be those of other files


class StatusLine:
    """A spinner and the phase. If the phase is counted, also a bar and the time left."""

    def __init__(self) -> None:
        self._spinner = Spinner("dots", style="green")
        self._status = Status("Starting")
        self._started_at = self._moving_since = self._updated_at = time.monotonic()

    def update(self, status: Status) -> None:
        self._updated_at = time.monotonic()
        if status.phase != self._status.phase or status.done < self._status.done:
            self._started_at = self._updated_at
        if not _is_moving(status):  # What comes before, such as building a graph, has another pace.
            self._moving_since = self._updated_at
        self._status = status

    def __rich__(self) -> Table:
        status = self._status
        cells: list[RenderableType] = [self._spinner, Text(printable(status.phase))]
        if status.total:
            cells += [ProgressBar(status.total, status.done, _BAR_WIDTH), Text(status.amount)]
        cells.append(Text(self._time_text(), "dim"))
        line = Table.grid(*(Column(no_wrap=True) for _ in cells), padding=(0, 1))
        line.add_row(*cells)
        return line

    def _time_text(self) -> str:
        """The time left at the pace so far, or else the time that has passed."""
        status, now = self._status, time.monotonic()
        allowed = None if status.time_limit is None else self._started_at + status.time_limit - now
        if status.total and _is_moving(status):
            pace = (self._updated_at - self._moving_since) / status.done
            left = self._updated_at + pace * (status.total - status.done) - now
            if left > 0 and (allowed is None or left < allowed):
                return f"{_clock(left)} left"
        if allowed is not None and allowed > 0:
            return f"at most {_clock(allowed)} left"
        return _clock(now - self._started_at)


def _is_moving(status: Status) -> bool:
    least = (status.total or 0) * _LEAST_SHARE if status.unit == BYTES else 0
    return status.done > least


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes}:{seconds:02}"
