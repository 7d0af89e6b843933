"""Opens the two models that validation compares, with the same random numbers in both."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dtx.output.folder import OutputFolder
from dtx.runtime.expanded import device_files_recipe, linked_recipe
from dtx.runtime.recipe import Recipe
from dtx.validation.original import open_original
from dtx.validation.random_ops import make_expanded_stateless
from dtx.validation.recording import Recorder

# An output folder holds the expanded model in two forms. These are their names in messages.
LINKED_FILE = "saved_model.pb"
DEVICE_FILES = "devices/"


@dataclass
class ModelPair:
    """An expanded model and its original, with the options for running them."""

    folder: OutputFolder
    original: Path
    steps: int
    tolerance: float | None
    allow_unsafe_ops: bool
    progress: Callable[[str], None]
    # The keys of the random ops that are made stateless in both models.
    random_keys: set[int] = field(default_factory=set)

    def expanded_recipe(self, files: str) -> Recipe:
        """The recipe for `LINKED_FILE` or `DEVICE_FILES`, with its random ops made stateless.

        Call this before `recorder`, since it finds the ops to replace in the original.
        """

        def make_stateless(graph: Any) -> None:
            self.random_keys |= make_expanded_stateless(graph)

        read = linked_recipe if files == LINKED_FILE else device_files_recipe
        return read(self.folder, self.allow_unsafe_ops, make_stateless)

    @contextlib.contextmanager
    def recorder(self, keeps_random_ops: bool = False) -> Iterator[Recorder]:
        """Load the original into a new session, to record its results."""
        self.progress("Running the original")
        keys = () if keeps_random_ops else self.random_keys
        with open_original(self.original, self.folder, self.allow_unsafe_ops, keys) as session:
            yield Recorder(session, self.folder, self.steps, self.tolerance)
