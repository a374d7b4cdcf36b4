"""TLS between workers. Each side's certificate must come from the one CA; its name is proved by the secret instead."""

import ssl
from pathlib import Path

from stoker.api.errors import BadInput


def tls_context(directory: str, server: bool) -> ssl.SSLContext | None:
    if not directory:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    try:
        context.load_verify_locations(Path(directory, "ca.crt"))
        context.load_cert_chain(Path(directory, "tls.crt"), Path(directory, "tls.key"))
    except OSError as error:
        raise BadInput(f"cannot load ca.crt, tls.crt and tls.key from {directory}: {error.strerror}") from None
    return context
