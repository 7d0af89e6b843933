"""TF Serving's prediction and model services, apart from how requests and answers are encoded."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from grpc import StatusCode
from numpy.typing import NDArray
from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2

from dtx.errors import WorkerLost
from dtx.ir import DType
from dtx.output.folder import NamedSignature
from dtx.runtime.arrays import Arrays
from dtx.runtime.inputs import as_batch
from dtx.server.calls import REQUEST, flat_columns
from dtx.server.metrics import Metrics
from dtx.server.refusals import BadRequest, Refusal, refusal_for
from dtx.server.servable import DEFAULT_SIGNATURE
from dtx.server.settings import Log, Settings
from dtx.server.versions import Version, Versions
from dtx.text import listed, shape_text

SENDING_SECONDS = 5  # how long a server that stops waits for clients to take their last answers

_MAX_LISTED_SIGNATURES = 20
_IDLE_POLL_SECONDS = 0.05
# The keys that TensorFlow's conventions give to classification and regression signatures.
_EXAMPLES = "inputs"
_CLASSES = "classes"
_SCORES = "scores"
_REGRESSION = "outputs"


class ModelSpec(NamedTuple):
    """Which model a request is for."""

    name: str
    version: int | None = None
    label: str = ""


class Target(NamedTuple):
    """A signature of a version. Call it before the next `await`, or the version may be gone."""

    version: Version
    signature: NamedSignature


class Classification(NamedTuple):
    """Both have a row for each example, and a column for each class."""

    labels: NDArray[Any]
    scores: NDArray[Any]


class Service:
    def __init__(self, settings: Settings, versions: Versions, metrics: Metrics, log: Log) -> None:
        self.settings = settings
        self.versions = versions
        self.metrics = metrics
        self._log = log
        self._pending = 0
        metrics.pending.set_function(lambda: self._pending)

    @contextlib.contextmanager
    def admitting(self, api: str, entrypoint: str) -> Iterator[None]:
        """Enclose the work on a request for the model. Any error in it leaves as a Refusal."""
        start = time.perf_counter()
        code = StatusCode.CANCELLED
        self._pending += 1
        try:
            if self._pending > self.settings.max_queue:
                cause = f"the queue is full, with {self.settings.max_queue} requests. Try again."
                raise Refusal(StatusCode.UNAVAILABLE, cause)
            yield
            code = StatusCode.OK
        except Exception as error:
            refusal = self._refusal_for(error)
            code = refusal.code
            raise refusal from None
        finally:
            self._pending -= 1
            self.metrics.count_request(api, entrypoint, code, time.perf_counter() - start)

    async def idle(self) -> None:
        """Wait until all requests are answered."""
        while self._pending:
            await asyncio.sleep(_IDLE_POLL_SECONDS)

    def _refusal_for(self, error: Exception) -> Refusal:
        if isinstance(error, WorkerLost):
            self.versions.lose_workers(error)
        if refusal := refusal_for(error, self.settings.base):
            return refusal
        self._log.warn(f"a request has met a bug in dtx: {error!r}")
        return Refusal(StatusCode.INTERNAL, "the server has failed. Its log has the cause.")

    def _require_model(self, spec: ModelSpec) -> None:
        if not spec.name:
            raise BadRequest("the request names no model")
        if spec.name != self.settings.model_name:
            cause = f"no model is called {spec.name[:100]!r}. This is {self.settings.model_name}."
            raise Refusal(StatusCode.NOT_FOUND, cause)
        if spec.label:
            raise BadRequest("versions have no labels here. Give a number, or none for the latest.")

    def version(self, spec: ModelSpec) -> Version:
        self._require_model(spec)
        return self.versions.serving(spec.version)

    def target(self, spec: ModelSpec, signature_name: str) -> Target:
        version = self.version(spec)
        signatures = version.servable.signatures
        name = signature_name or DEFAULT_SIGNATURE
        if name not in signatures:
            known = listed(signatures, _MAX_LISTED_SIGNATURES)
            cause = f"the model has no signature {name[:100]!r}. It has: {known}."
            raise Refusal(StatusCode.FAILED_PRECONDITION, cause)
        return Target(version, signatures[name])

    def status(self, spec: ModelSpec) -> Any:
        """A GetModelStatusResponse."""
        self._require_model(spec)
        response = get_model_status_pb2.GetModelStatusResponse()
        for number, (state, failure) in self.versions.statuses().items():
            if spec.version in (None, number):
                code, message = (failure.code, failure.message) if failure else (StatusCode.OK, "")
                status = {"error_code": code.value[0], "error_message": message}
                response.model_version_status.add(version=number, state=state, status=status)
        if not response.model_version_status:
            which = "any version" if spec.version is None else f"version {spec.version}"
            raise Refusal(StatusCode.NOT_FOUND, f"the server has not tried to load {which}")
        return response


def signature_defs(version: Version) -> Any:
    """A SignatureDefMap."""
    message = get_model_metadata_pb2.SignatureDefMap()
    for name, serialized in version.servable.signature_defs.items():
        message.signature_def[name].MergeFromString(serialized)
    return message


async def predict(target: Target, arrays: Arrays, output_keys: Sequence[str] = ()) -> Arrays:
    version, signature = target
    outputs = await version.scheduler.submit(version.servable.fit(signature, arrays, output_keys))
    # A column that came as a vector goes back as one, as it does from TF Serving.
    columns = {(len(arrays[key]), 1) for key in flat_columns(signature, arrays)}
    return {key: array[:, 0] if array.shape in columns else array for key, array in outputs.items()}


def submit_examples(
    target: Target, examples: list[bytes], is_regression: bool
) -> asyncio.Future[Arrays]:
    """Start a classification or a regression of serialized tf.Example messages."""
    version, signature = target
    wanted = [_REGRESSION] if is_regression else [_CLASSES, _SCORES]
    output_keys = [key for key in wanted if key in signature.outputs]
    takes_examples = list(signature.inputs_by_any_key) == [_EXAMPLES] and (
        signature.inputs[_EXAMPLES].dtype is DType.string
    )
    if not takes_examples or not output_keys:
        raise BadRequest(
            f"{signature.name} is no signature for {'regress' if is_regression else 'classify'}, "
            f"which takes strings as `{_EXAMPLES}` and gives {' or '.join(wanted)}. Use predict."
        )
    if not examples:
        raise BadRequest("the request has no examples")
    arrays = as_batch(examples, signature, REQUEST)
    return version.scheduler.submit(version.servable.fit(signature, arrays, output_keys))


def as_classification(outputs: Arrays, examples: int) -> Classification:
    """A model may give only the labels, or only the scores."""
    shape = next(iter(outputs.values())).shape
    labels = outputs.get(_CLASSES, np.full(shape, b"", object))
    scores = outputs.get(_SCORES, np.zeros(shape, np.float32))
    has_shape = len(shape) == 2 and shape[0] == examples and labels.shape == scores.shape
    if not has_shape or not labels.dtype.hasobject or scores.dtype != np.float32:
        raise _unfit_outputs(outputs, f"strings and float32 scores of the shape [{examples}, N]")
    return Classification(labels, scores)


def as_regression(outputs: Arrays, examples: int) -> NDArray[Any]:
    values = outputs[_REGRESSION]
    if values.shape not in ((examples,), (examples, 1)) or values.dtype != np.float32:
        raise _unfit_outputs(outputs, f"float32 of the shape [{examples}] or [{examples}, 1]")
    return values.reshape(examples)


def _unfit_outputs(outputs: Arrays, expected: str) -> BadRequest:
    given = [f"{key} as {array.dtype} {shape_text(array.shape)}" for key, array in outputs.items()]
    return BadRequest(f"the model gives {' and '.join(given)}, and not {expected}. Use predict.")
