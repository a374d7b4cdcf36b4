"""The gRPC services that kubelet calls, as thin translations to `Plugin`."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from stoker import __version__
from stoker.api.errors import AccessDenied, BadInput, NotFound, StokerError, Unavailable
from stoker.api.names import CSI_DRIVER
from stoker.csi.plugin import Plugin
from stoker.csi.proto import csi_pb2 as csi
from stoker.csi.proto import registration_pb2 as registration
from stoker.csi.volume_request import parse_request

log = logging.getLogger(__name__)

Call = Callable[[Any], Awaitable[Message]]

calls_made = Counter[tuple[str, ...]]()
"""By name and result."""

_CODES: dict[type[Exception], grpc.StatusCode] = {
    AccessDenied: grpc.StatusCode.PERMISSION_DENIED,
    BadInput: grpc.StatusCode.INVALID_ARGUMENT,
    NotFound: grpc.StatusCode.NOT_FOUND,
    Unavailable: grpc.StatusCode.UNAVAILABLE,
}


def csi_services(plugin: Plugin, node_name: str, pods_dir: Path) -> list[grpc.GenericRpcHandler]:
    def target(path: str) -> Path:
        if pods_dir not in Path(path).parents or ".." in Path(path).parts:
            raise BadInput(f"{path!r} is not below {pods_dir}: set the chart's nodePlugin.kubeletDir to kubelet's root")
        return Path(path)

    async def publish(request: csi.NodePublishVolumeRequest) -> Message:
        await plugin.publish(parse_request(request.volume_context, target(request.target_path), request.readonly))
        return csi.Empty()

    async def unpublish(request: csi.NodeUnpublishVolumeRequest) -> Message:
        await plugin.unpublish(target(request.target_path))
        return csi.Empty()

    services = csi.DESCRIPTOR.services_by_name
    return [
        _service(
            services["Identity"],
            GetPluginInfo=_always(csi.GetPluginInfoResponse(name=CSI_DRIVER, vendor_version=__version__)),
            GetPluginCapabilities=_always(csi.Empty()),
            Probe=_always(csi.Empty()),
        ),
        _service(
            services["Node"],
            NodeGetInfo=_always(csi.NodeGetInfoResponse(node_id=node_name)),
            NodeGetCapabilities=_always(csi.Empty()),
            NodePublishVolume=publish,
            NodeUnpublishVolume=unpublish,
        ),
    ]


def registration_service(endpoint: Path, registered: asyncio.Event) -> grpc.GenericRpcHandler:
    async def notify(status: registration.RegistrationStatus) -> Message:
        if status.plugin_registered:
            log.info("Registered with kubelet")
            registered.set()
        else:
            log.error("kubelet refused the plugin, and will try again: %s", status.error)
        return registration.RegistrationStatusResponse()

    info = registration.PluginInfo(
        type="CSIPlugin", name=CSI_DRIVER, endpoint=str(endpoint), supported_versions=["1.0.0"]
    )
    service = registration.DESCRIPTOR.services_by_name["Registration"]
    return _service(service, GetInfo=_always(info), NotifyRegistrationStatus=notify)


def _always(response: Message) -> Call:
    async def call(_request: Message) -> Message:
        return response

    return call


def _service(service: ServiceDescriptor, **calls: Call) -> grpc.GenericRpcHandler:
    handlers = {
        method.name: grpc.unary_unary_rpc_method_handler(
            _with_status_codes(calls[method.name]), GetMessageClass(method.input_type).FromString
        )
        for method in service.methods
    }
    return grpc.method_handlers_generic_handler(service.full_name, handlers)


def _with_status_codes(call: Call) -> Callable[[Message, Any], Awaitable[bytes]]:
    """kubelet puts a failure's message in an event on the pod."""

    async def handle(request: Message, context: Any) -> bytes:
        try:
            response = await call(request)
            calls_made[call.__name__, "done"] += 1
            return response.SerializeToString()
        except (StokerError, OSError) as error:
            calls_made[call.__name__, "failed"] += 1
            log.warning("%s failed: %s", call.__name__, error)
            await context.abort(_CODES.get(type(error), grpc.StatusCode.INTERNAL), str(error))
            raise

    return handle
