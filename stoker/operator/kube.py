"""The few calls that the operator makes to the API server, on plain manifests."""

import json
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Self
from urllib.parse import quote

from kubernetes.aio.client import ApiClient

from stoker.api.crds import DEFINITIONS
from stoker.api.names import API_VERSION
from stoker.api.resource import Manifest

TIMEOUT = 20.0
_APPLY = {"fieldManager": "stoker", "force": "true"}
_COLLECTIONS = {
    "Event": ("/api/v1", "events"),
    "Pod": ("/api/v1", "pods"),
    "PersistentVolume": ("/api/v1", "persistentvolumes"),
    "PersistentVolumeClaim": ("/api/v1", "persistentvolumeclaims"),
    "Secret": ("/api/v1", "secrets"),
    "Service": ("/api/v1", "services"),
    "CSIDriver": ("/apis/storage.k8s.io/v1", "csidrivers"),
    "CustomResourceDefinition": ("/apis/apiextensions.k8s.io/v1", "customresourcedefinitions"),
    "DaemonSet": ("/apis/apps/v1", "daemonsets"),
    **{each.kind: (f"/apis/{API_VERSION}", each.plural) for each in DEFINITIONS},
}


class ApiError(Exception):
    """The API server answered, and said no."""


class Missing(ApiError):
    pass


class Conflict(ApiError):
    pass


_ERRORS: dict[int, type[ApiError]] = {HTTPStatus.NOT_FOUND: Missing, HTTPStatus.CONFLICT: Conflict}


@dataclass(frozen=True)
class Ref:
    """One object or, without a name, a collection."""

    kind: str
    namespace: str = ""
    name: str = ""

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        metadata = manifest["metadata"]
        return cls(manifest["kind"], metadata.get("namespace", ""), metadata["name"])

    @property
    def path(self) -> str:
        root, plural = _COLLECTIONS[self.kind]
        scope = ("namespaces", self.namespace) if self.namespace else ()
        return "/".join([root, *(quote(part, safe="") for part in (*scope, plural, self.name) if part)])


class Kube:
    def __init__(self, client: ApiClient) -> None:
        self._client = client

    async def find(self, ref: Ref) -> Manifest | None:
        with suppress(Missing):
            return await self._request("GET", ref.path)
        return None

    async def list(self, collection: Ref, selector: str = "") -> list[Manifest]:
        listing = await self._request("GET", collection.path, {"labelSelector": selector})
        return [item | {"kind": collection.kind} for item in listing["items"]]

    async def apply(self, manifest: Manifest) -> Manifest:
        return await self._request("PATCH", Ref.of(manifest).path, _APPLY, manifest)

    async def create(self, manifest: Manifest) -> None:
        """Leaves one of that name as it is."""
        ref = Ref.of(manifest)
        with suppress(Conflict):
            await self._request("POST", Ref(ref.kind, ref.namespace).path, body=manifest)

    async def apply_status(self, resource: Manifest, status: Manifest) -> None:
        # The uid keeps this status off a newer resource of the same name.
        identity = {key: value for key, value in resource["metadata"].items() if key in ("name", "namespace", "uid")}
        body = {"apiVersion": API_VERSION, "kind": resource["kind"], "metadata": identity, "status": status}
        with suppress(Missing):
            await self._request("PATCH", f"{Ref.of(resource).path}/status", _APPLY, body)

    async def delete(self, ref: Ref, uid: str = "") -> None:
        """With a uid, it spares a newer object of the same name."""
        with suppress(Missing, Conflict):
            await self._request("DELETE", ref.path, body={"preconditions": {"uid": uid}} if uid else None)

    async def drop_finalizers(self, ref: Ref) -> None:
        with suppress(Missing):
            await self._request("PATCH", ref.path, body={"metadata": {"finalizers": None}})

    async def _request(
        self, method: str, path: str, query: dict[str, str] | None = None, body: Manifest | None = None
    ) -> Manifest:
        patch_type = "application/apply-patch+yaml" if query == _APPLY else "application/merge-patch+json"
        content_type = patch_type if method == "PATCH" else "application/json"
        request = await self._client.param_serialize(
            method,
            path,
            query_params=list((query or {}).items()),
            header_params={"Accept": "application/json", "Content-Type": content_type},
            body=body,
            auth_settings=["BearerToken"],
        )
        response = await self._client.call_api(*request, _request_timeout=TIMEOUT)
        text = await response.response.read()
        if response.status < HTTPStatus.MULTIPLE_CHOICES:
            manifest: Manifest = json.loads(text)
            return manifest
        message = f"the API server answered {response.status}"
        with suppress(ValueError, KeyError):
            message = json.loads(text)["message"]
        raise _ERRORS.get(response.status, ApiError)(message)
