"""TF Serving's REST API, with its metrics and a health check."""

import asyncio
import contextlib
import re
import socket
import zlib
from collections.abc import Iterator
from typing import Any

import prometheus_client
import uvicorn
from google.protobuf.json_format import MessageToDict
from grpc import StatusCode
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import request_response

from dtx.server import json_codec, proto_codec, service
from dtx.server.refusals import BadRequest, Refusal, TooLarge
from dtx.server.service import SENDING_SECONDS, ModelSpec, Service, Target

_METRICS_PATH = "/monitoring/prometheus/metrics"
_HEALTH_PATH = "/health"
_MODEL_PATH = re.compile(
    r"/v1/models/(?P<name>[^/:]+)(/versions/(?P<version>[0-9]{1,18})|/labels/(?P<label>[^/:]+))?"
    r"(:(?P<api>predict|classify|regress)|/(?P<metadata>metadata))?",
    re.IGNORECASE,
)
_PATHS = (
    "POST /v1/models/NAME[/versions/N]:predict, :classify or :regress, "
    "or GET /v1/models/NAME[/versions/N][/metadata]"
)
# As TF Serving maps them. Any other code is 500.
_HTTP_STATUSES = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.FAILED_PRECONDITION: 400,
    StatusCode.OUT_OF_RANGE: 400,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.ALREADY_EXISTS: 409,
    StatusCode.ABORTED: 409,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.CANCELLED: 499,
    StatusCode.UNIMPLEMENTED: 501,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}
_CONTENT_TOO_LARGE = 413
_SILENCE_SECONDS = 10  # A client that stops sending its request must not keep a place in the queue.
_GZIP_WINDOW = 16 + zlib.MAX_WBITS


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """dtx handles the signals itself, since they concern gRPC too."""
        yield


class RestApi:
    def __init__(self, served: Service, listener: socket.socket) -> None:
        self._service = served
        self._listener = listener
        self._max_bytes = served.settings.max_request_bytes

    async def serve(self, stopping: asyncio.Event) -> None:
        """Answer requests until `stopping` is set, and then finish those under way."""
        certificate = self._service.settings.certificate
        config = uvicorn.Config(
            request_response(self._respond),
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="critical",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            ssl_certfile=certificate and certificate.chain,
            ssl_keyfile=certificate and certificate.key,
        )
        server = _Uvicorn(config)
        running = asyncio.create_task(server.serve([self._listener]))
        await stopping.wait()
        server.should_exit = True
        await self._service.idle()
        await asyncio.wait([running], timeout=SENDING_SECONDS)
        for connection in list(server.server_state.connections):  # Its client does not read.
            connection.transport.abort()
        await running

    async def _respond(self, request: Request) -> Response:
        path = request.scope["path"]
        if path == _METRICS_PATH:
            text = self._service.metrics.as_text()
            return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)
        try:
            return _json_response(await self._answer(request, path))
        except Refusal as refusal:
            status = _HTTP_STATUSES.get(refusal.code, 500)
            if isinstance(refusal, TooLarge):
                status = _CONTENT_TOO_LARGE
            return _json_response(json_codec.dumps({"error": refusal.message}), status)

    async def _answer(self, request: Request, path: str) -> bytes:
        if path == _HEALTH_PATH:
            return json_codec.dumps({"version": str(self._service.versions.serving(None).number)})
        parsed = _MODEL_PATH.fullmatch(path)
        if parsed is None or request.method != ("POST" if parsed["api"] else "GET"):
            raise BadRequest(f"cannot {request.method} {path[:200]}. Use {_PATHS}.")
        version = int(parsed["version"]) if parsed["version"] else None
        spec = ModelSpec(parsed["name"], version, parsed["label"] or "")
        if parsed["metadata"]:
            return json_codec.dumps(self._metadata(spec))
        if not parsed["api"]:
            return json_codec.dumps(_as_dict(self._service.status(spec)))

        api = parsed["api"].lower()
        with self._service.admitting(api, "REST"):
            document = json_codec.parse_object(await self._read_body(request))
            signature_name = document.get("signature_name", "")
            if not isinstance(signature_name, str):
                raise BadRequest("`signature_name` must be a string")
            target = self._service.target(spec, signature_name)
            if api == "predict":
                return json_codec.dumps(await _predict(target, document))
            results = await self._infer(target, document, is_regression=api == "regress")
            return json_codec.dumps({"results": results})

    async def _read_body(self, request: Request) -> bytes:
        if int(request.headers.get("content-length", 0)) > self._max_bytes:
            raise TooLarge("the request", self._max_bytes)
        body = bytearray()
        try:
            async with asyncio.timeout(_SILENCE_SECONDS) as timeout:
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > self._max_bytes:
                        raise TooLarge("the request", self._max_bytes)
                    timeout.reschedule(asyncio.get_running_loop().time() + _SILENCE_SECONDS)
        except (TimeoutError, ClientDisconnect):
            raise Refusal(StatusCode.CANCELLED, "the request did not arrive in full") from None
        is_compressed = request.headers.get("content-encoding", "").lower() == "gzip"
        return self._decompressed(body) if is_compressed else bytes(body)

    def _decompressed(self, body: bytearray) -> bytes:
        try:
            content = zlib.decompressobj(_GZIP_WINDOW).decompress(body, self._max_bytes + 1)
        except zlib.error as error:
            raise BadRequest(f"the request is not gzip: {error}") from None
        if len(content) > self._max_bytes:
            raise TooLarge("the decompressed request", self._max_bytes)
        return content

    def _metadata(self, spec: ModelSpec) -> object:
        version = self._service.version(spec)
        return {
            "model_spec": {"name": spec.name, "signature_name": "", "version": str(version.number)},
            "metadata": {"signature_def": _as_dict(service.signature_defs(version))},
        }

    async def _infer(self, target: Target, document: dict[str, Any], is_regression: bool) -> object:
        message = json_codec.read_examples(document)
        examples = proto_codec.serialized_examples(message, self._max_bytes)
        outputs = await service.submit_examples(target, examples, is_regression)
        if is_regression:
            return json_codec.tensor(service.as_regression(outputs, len(examples)))
        return json_codec.as_pairs(*service.as_classification(outputs, len(examples)))


async def _predict(target: Target, document: dict[str, Any]) -> object:
    if ("instances" in document) == ("inputs" in document):
        raise BadRequest("the request must have either `instances` or `inputs`")
    signature = target.signature
    required = target.version.servable.required_keys(signature)
    if "instances" in document:
        arrays = json_codec.read_rows(document.pop("instances"), signature, required)
        return {"predictions": json_codec.as_rows(await service.predict(target, arrays))}
    arrays = json_codec.read_columns(document.pop("inputs"), signature, required)
    return {"outputs": json_codec.as_columns(await service.predict(target, arrays))}


def _as_dict(message: Any) -> object:
    return MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )


def _json_response(content: bytes, status: int = 200) -> Response:
    return Response(content, status, media_type="application/json")
