"""The webhook's process. The chart owns its registration, which sends it only annotated pods."""

from http import HTTPStatus
from pathlib import Path
from typing import Any

import kopf

from stoker.api.errors import BadInput
from stoker.api.names import DATASETS_ANNOTATION
from stoker.operator.injection import inject
from stoker.operator.installation import Installation

PORT = 9443
ROUTE = "inject"
CERTIFICATES = Path("/etc/stoker/tls")


async def run_webhook(installation: Installation, settings: kopf.OperatorSettings) -> None:
    settings.admission.server = kopf.WebhookServer(
        port=PORT, certfile=CERTIFICATES / "tls.crt", pkeyfile=CERTIFICATES / "tls.key"
    )
    registry = kopf.OperatorRegistry()
    kopf.on.login(registry=registry)(kopf.login_via_client)

    @kopf.on.mutate("", "v1", "pods", id=ROUTE, annotations={DATASETS_ANNOTATION: kopf.PRESENT}, registry=registry)
    async def mount_datasets(body: kopf.Body, patch: kopf.Patch, **_: Any) -> None:
        try:
            spec = inject(dict(body), installation)
        except BadInput as error:
            raise kopf.AdmissionError(f"{DATASETS_ANNOTATION}: {error}", code=HTTPStatus.BAD_REQUEST) from None
        patch.fns.append(lambda pod: pod.update({"spec": spec}))

    await kopf.operator(registry=registry, settings=settings, clusterwide=True)
