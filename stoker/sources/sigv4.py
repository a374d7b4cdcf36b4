"""AWS Signature Version 4. A body is not signed, but its Content-MD5 is.

botocore's signer derives the signing key anew for each request and takes about as much CPU as the request itself.
"""

import hmac
import time
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256

EMPTY_BODY = sha256().hexdigest()


@dataclass(frozen=True, repr=False)
class Keys:
    access_key: str
    secret_key: str
    token: str | None = None


def sign(
    keys: Keys,
    region: str,
    service: str,
    method: str,
    host: str,
    path: str,
    query: str,
    of_body: dict[str, str] | None = None,
) -> dict[str, str]:
    """The headers that authorise a request. `path` and `query` are encoded already, and `query` is sorted.
    A request with a body gives its headers, in lower case."""
    stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    scope = f"{stamp[:8]}/{region}/{service}/aws4_request"
    payload = EMPTY_BODY if of_body is None else "UNSIGNED-PAYLOAD"
    headers = {"host": host, "x-amz-content-sha256": payload, "x-amz-date": stamp}
    if keys.token:
        headers["x-amz-security-token"] = keys.token
    if of_body:
        headers = dict(sorted((headers | of_body).items()))
    names = ";".join(headers)
    lines = "".join([f"{name}:{value}\n" for name, value in headers.items()])
    signed = signature(keys.secret_key, stamp, scope, f"{method}\n{path}\n{query}\n{lines}\n{names}\n{payload}")
    headers["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={keys.access_key}/{scope}, SignedHeaders={names}, Signature={signed}"
    )
    return headers


def signature(secret_key: str, stamp: str, scope: str, canonical_request: str) -> str:
    digest = sha256(canonical_request.encode(errors="surrogateescape")).hexdigest()
    return mac(secret_key, scope, f"AWS4-HMAC-SHA256\n{stamp}\n{scope}\n{digest}")


def mac(secret_key: str, scope: str, text: str) -> str:
    signer = _signer(secret_key, scope).copy()
    signer.update(text.encode())
    return signer.hexdigest()


@lru_cache(maxsize=256)
def _signer(secret_key: str, scope: str) -> hmac.HMAC:
    key = f"AWS4{secret_key}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return hmac.new(key, digestmod="sha256")
