"""The folder of `dtx example`. A second run keeps whatever the user has changed or added."""

import io
import os
from pathlib import Path

from dtx.errors import InputError, RunError
from dtx.files import staging_area, write_atomically


class ExampleFolder:
    """The paths of the example's files, and the code that creates them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model"
        self.spec = path / "spec.yaml"
        self.inputs = path / "inputs.npz"
        self.out = path / "out"
        # An empty file by which a later run knows that the folder is the example's.
        self._marker = path / ".dtx-example"

    def claim(self) -> None:
        """Create and mark the folder. Raises InputError if the path holds something else."""
        if self._marker.is_file():
            return
        is_empty_folder = self.path.is_dir() and not any(self.path.iterdir())
        if os.path.lexists(self.path) and not is_empty_folder:
            raise InputError(
                f"{self.path} exists and dtx example did not write it. Name a new or empty folder."
            )
        self.path.mkdir(parents=True, exist_ok=True)
        self._marker.touch()

    def write_missing(self) -> list[Path]:
        """Write the model, the spec and the inputs unless they exist, and return the new paths."""
        # These imports load TensorFlow, which `claim` should not have to wait for.
        import numpy as np

        from dtx.example import model as example_model
        from dtx.runtime.quiet import tf

        paths = (self.model, self.spec, self.inputs)
        missing = [path for path in paths if not os.path.lexists(path)]
        if self.model in missing:
            with staging_area(self.model) as staging:
                try:
                    example_model.export(staging / "model")
                except tf.errors.OpError as error:
                    raise RunError(f"cannot write {self.model}: {error.message}") from error
                (staging / "model").rename(self.model)
        if self.spec in missing:
            write_atomically(self.spec, example_model.SPEC)
        if self.inputs in missing:
            archive = io.BytesIO()
            np.savez(archive, tokens=example_model.sample_tokens())
            write_atomically(self.inputs, archive.getvalue())
        return missing
