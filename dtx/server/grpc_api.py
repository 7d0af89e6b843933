"""TF Serving's gRPC API, and gRPC's standard health service."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from tensorflow_serving.apis import (
    classification_pb2,
    get_model_metadata_pb2,
    get_model_status_pb2,
    inference_pb2,
    model_pb2,
    predict_pb2,
    regression_pb2,
)

from dtx.errors import RunError
from dtx.runtime.arrays import Arrays
from dtx.server import proto_codec, service
from dtx.server.refusals import BadRequest, Refusal
from dtx.server.service import SENDING_SECONDS, ModelSpec, Service, Target

_PREDICTION_SERVICE = "tensorflow.serving.PredictionService"
_MODEL_SERVICE = "tensorflow.serving.ModelService"
_CLASSIFY = "tensorflow/serving/classify"
_REGRESS = "tensorflow/serving/regress"
_SIGNATURE_DEF = "signature_def"  # the only field of the metadata
_HEALTH_POLL_SECONDS = 0.05
_FOR_EVER_SECONDS = 1e6

_Method = Callable[[Any], Awaitable[bytes]]  # from a request message to the serialized response


class _Health(health.aio.HealthServicer):  # type: ignore[misc]
    """Tells the clients that watch of each change that `refresh` finds."""

    def __init__(self, served: Service) -> None:
        super().__init__()
        self._versions = served.versions
        self._was_ready: bool | None = None

    async def refresh(self) -> None:
        is_ready = self._versions.is_ready
        if is_ready == self._was_ready:
            return
        self._was_ready = is_ready
        states = health_pb2.HealthCheckResponse
        for name in ("", _PREDICTION_SERVICE):
            await self.set(name, states.SERVING if is_ready else states.NOT_SERVING)

    async def Check(self, request: Any, context: Any) -> Any:
        await self.refresh()
        return await super().Check(request, context)


class GrpcApi:
    def __init__(self, served: Service, address: str) -> None:
        self._service = served
        self._max_bytes = served.settings.max_request_bytes
        options = [
            ("grpc.max_receive_message_length", self._max_bytes),
            ("grpc.max_send_message_length", -1),
            ("grpc.so_reuseport", 0),  # Otherwise two servers would silently share a port.
        ]
        self._server = grpc.aio.server(handlers=self._handlers(), options=options)
        self._health = _Health(served)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        self.port = self._bind(address)

    def _bind(self, address: str) -> int:
        certificate = self._service.settings.certificate
        try:
            if certificate is None:
                return int(self._server.add_insecure_port(address))
            pair = (certificate.key.read_bytes(), certificate.chain.read_bytes())
            return int(self._server.add_secure_port(address, grpc.ssl_server_credentials([pair])))
        except RuntimeError as error:
            raise RunError(f"gRPC cannot listen on {address}. Choose another --port.") from error

    async def serve(self, stopping: asyncio.Event) -> None:
        """Answer requests until `stopping` is set, and then finish those under way."""
        await self._health.refresh()
        await self._server.start()
        while not stopping.is_set():
            await asyncio.sleep(_HEALTH_POLL_SECONDS)
            await self._health.refresh()
        await self._health.enter_graceful_shutdown()
        # A client that watches the health never ends its call, so only the others are waited for.
        stop = asyncio.create_task(self._server.stop(grace=_FOR_EVER_SECONDS))
        await asyncio.sleep(_HEALTH_POLL_SECONDS)
        await self._service.idle()
        await self._server.stop(grace=SENDING_SECONDS)
        await stop

    def _handlers(self) -> list[Any]:
        classify = functools.partial(self._infer, is_regression=False)
        regress = functools.partial(self._infer, is_regression=True)
        predictions: dict[str, tuple[Any, _Method]] = {
            "Predict": (predict_pb2.PredictRequest, self._predict),
            "Classify": (classification_pb2.ClassificationRequest, classify),
            "Regress": (regression_pb2.RegressionRequest, regress),
            "MultiInference": (inference_pb2.MultiInferenceRequest, self._multi_inference),
        }
        methods = {
            api: _handler(message, self._admitted(api, method))
            for api, (message, method) in predictions.items()
        }
        methods["GetModelMetadata"] = _handler(
            get_model_metadata_pb2.GetModelMetadataRequest, self._metadata
        )
        status = _handler(get_model_status_pb2.GetModelStatusRequest, self._status)
        return [
            grpc.method_handlers_generic_handler(_PREDICTION_SERVICE, methods),
            grpc.method_handlers_generic_handler(_MODEL_SERVICE, {"GetModelStatus": status}),
        ]

    def _admitted(self, api: str, method: _Method) -> _Method:
        async def call(request: Any) -> bytes:
            with self._service.admitting(api, "GRPC"):
                return await method(request)

        return call

    def _target(self, model_spec: Any) -> Target:
        return self._service.target(_read_spec(model_spec), model_spec.signature_name)

    def _answering_spec(self, target: Target) -> Any:
        return model_pb2.ModelSpec(
            name=self._service.settings.model_name,
            version={"value": target.version.number},
            signature_name=target.signature.name,
        )

    async def _predict(self, request: Any) -> bytes:
        target = self._target(request.model_spec)
        arrays = proto_codec.read_inputs(request.inputs, self._max_bytes)
        outputs = await service.predict(target, arrays, list(request.output_filter))
        return proto_codec.predict_response(self._answering_spec(target), outputs)

    async def _infer(self, request: Any, is_regression: bool) -> bytes:
        target = self._target(request.model_spec)
        examples = proto_codec.serialized_examples(request.input, self._max_bytes)
        outputs = await service.submit_examples(target, examples, is_regression)
        if is_regression:
            response = regression_pb2.RegressionResponse(
                result=_regressions(outputs, len(examples))
            )
        else:
            result = _classifications(outputs, len(examples))
            response = classification_pb2.ClassificationResponse(result=result)
        response.model_spec.CopyFrom(self._answering_spec(target))
        return _serialized(response)

    async def _multi_inference(self, request: Any) -> bytes:
        """Each task is a call of its own."""
        targets = [self._target(task.model_spec) for task in request.tasks]
        methods = [task.method_name for task in request.tasks]
        if not targets or len({target.signature.name for target in targets}) < len(targets):
            raise BadRequest("the request must have tasks, each for another signature")
        if not {*methods} <= {_CLASSIFY, _REGRESS}:
            raise BadRequest(f"the method_name of a task must be {_CLASSIFY} or {_REGRESS}")
        examples = proto_codec.serialized_examples(request.input, self._max_bytes)
        futures = []
        try:
            for target, method in zip(targets, methods, strict=True):
                futures.append(service.submit_examples(target, examples, method == _REGRESS))
            all_outputs = await asyncio.gather(*futures)
        finally:
            for future in futures:
                future.cancel()
        response = inference_pb2.MultiInferenceResponse()
        for target, method, outputs in zip(targets, methods, all_outputs, strict=True):
            result = response.results.add(model_spec=self._answering_spec(target))
            if method == _REGRESS:
                result.regression_result.CopyFrom(_regressions(outputs, len(examples)))
            else:
                result.classification_result.CopyFrom(_classifications(outputs, len(examples)))
        return _serialized(response)

    async def _metadata(self, request: Any) -> bytes:
        if set(request.metadata_field) != {_SIGNATURE_DEF}:
            raise BadRequest(f"metadata_field must be {_SIGNATURE_DEF}")
        version = self._service.version(_read_spec(request.model_spec))
        response = get_model_metadata_pb2.GetModelMetadataResponse(
            model_spec={"name": request.model_spec.name, "version": {"value": version.number}}
        )
        response.metadata[_SIGNATURE_DEF].Pack(service.signature_defs(version))
        return _serialized(response)

    async def _status(self, request: Any) -> bytes:
        return _serialized(self._service.status(_read_spec(request.model_spec)))


def _handler(message_type: Any, method: _Method) -> Any:
    async def handle(serialized: bytes, context: Any) -> Any:
        try:
            return await method(message_type.FromString(serialized))
        except DecodeError:
            code = grpc.StatusCode.INVALID_ARGUMENT
            message = f"the request is no {message_type.DESCRIPTOR.name}, or is nested too deeply"
        except Refusal as refusal:
            code, message = refusal.code, refusal.message
        await context.abort(code, message)

    return grpc.unary_unary_rpc_method_handler(handle)


def _read_spec(model_spec: Any) -> ModelSpec:
    version = model_spec.version.value if model_spec.HasField("version") else None
    return ModelSpec(model_spec.name, version, model_spec.version_label)


def _serialized(response: Any) -> bytes:
    return bytes(response.SerializeToString())


def _classifications(outputs: Arrays, examples: int) -> Any:
    result = classification_pb2.ClassificationResult()
    for labels, scores in zip(*service.as_classification(outputs, examples), strict=True):
        classes = [
            {"label": label.decode(errors="replace"), "score": score}
            for label, score in zip(labels, scores, strict=True)
        ]
        result.classifications.add(classes=classes)
    return result


def _regressions(outputs: Arrays, examples: int) -> Any:
    values = service.as_regression(outputs, examples)
    return regression_pb2.RegressionResult(regressions=[{"value": value} for value in values])
