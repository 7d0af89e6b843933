"""The folder of the built-in example. A second run keeps whatever the user has changed or added."""

import io
import os
from pathlib import Path

from dtx.errors import InputError, RunError
from dtx.files import staging_area, write_atomically


class ExampleFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model, self.spec, self.inputs = path / "model", path / "spec.yaml", path / "inputs.npz"
        self.out = path / "out"
        self._mark = path / ".dtx-example"

    def claim(self) -> None:
        """Make the folder, or raise InputError if it holds something that the example would replace."""
        if not self._mark.is_file():
            if os.path.lexists(self.path) and (not self.path.is_dir() or any(self.path.iterdir())):
                raise InputError(
                    f"{self.path} exists and dtx example did not write it. Name a new or empty folder."
                )
            self.path.mkdir(parents=True, exist_ok=True)
            self._mark.touch()

    def write_missing(self) -> list[Path]:
        """Write those of the model, the spec and the inputs that are not there, and return them."""
        import numpy as np

        from dtx.example import model as example_model
        from dtx.runtime.quiet import tf

        missing = [
            path for path in (self.model, self.spec, self.inputs) if not os.path.lexists(path)
        ]
        if self.model in missing:
            with staging_area(self.model) as stage:
                try:
                    example_model.export(stage / "model")
                except tf.errors.OpError as error:
                    raise RunError(f"cannot write {self.model}: {error.message}") from error
                (stage / "model").rename(self.model)
        if self.spec in missing:
            write_atomically(self.spec, example_model.SPEC)
        if self.inputs in missing:
            archive = io.BytesIO()
            np.savez(archive, tokens=example_model.sample_tokens())
            write_atomically(self.inputs, archive.getvalue())
        return missing
