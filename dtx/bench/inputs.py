"""The inputs that both models are timed on."""

import contextlib
from pathlib import Path

from dtx.errors import InputError
from dtx.output.folder import Folder, NamedSignature
from dtx.runtime.arrays import Arrays
from dtx.runtime.recipe import Recipe
from dtx.tf.exports import read_export
from dtx.validation.inputs.making import Maker, Original
from dtx.validation.inputs.random_source import vocabulary
from dtx.validation.inputs.warmup import Warmup, read_warmups
from dtx.validation.original import open_original
from dtx.validation.trials import Recorder


def made_up_inputs(
    folder: Folder, model: Path, signature: NamedSignature, linked: Recipe, allow_unsafe_ops: bool
) -> Arrays:
    """Those of validation's first call. They are tried in a session of their own, so that a first call stays one."""
    warmups: list[Warmup] = []
    with contextlib.suppress(InputError):  # Validation warns of a damaged file.
        warmups = read_warmups(folder.path)
    original = Original(
        model, read_export(model, folder.source.tags).meta_graph, vocabulary(linked), warmups
    )
    with open_original(model, folder, allow_unsafe_ops, ()) as session:
        return (
            Recorder(session, folder, 1, None)
            .record(signature, None, Maker(folder, signature, original))
            .inputs[0]
        )
