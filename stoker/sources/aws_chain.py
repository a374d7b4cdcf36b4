"""The standard AWS settings and credential providers, for trusted sources. No service model is loaded."""

import asyncio
import os
import time
from typing import Any

from aiobotocore.session import AioSession
from botocore.configprovider import ConfiguredEndpointProvider
from botocore.exceptions import BotoCoreError, ClientError, CredentialRetrievalError, HTTPClientError
from botocore.exceptions import ConnectionError as BotoConnectionError

from stoker.api.errors import AccessDenied, BadInput, Unavailable
from stoker.sources.sigv4 import Keys

REUSE_FOR = 10.0
"""botocore asks the provider on every call once credentials have under ten minutes left."""
RELOAD_AT_MOST_EVERY = 1.0


class AwsChain:
    def __init__(self) -> None:
        session = AioSession()
        try:
            profile = session.get_scoped_config()
            configured = ConfiguredEndpointProvider(session.full_config, profile, "s3").provide()
            ignored = session.get_config_variable("ignore_configured_endpoint_urls")
            self.endpoint: str | None = None if ignored else configured
            self.region: str | None = session.get_config_variable("region")
            self.ca_file: str | None = session.get_config_variable("ca_bundle")
            self.addressing: str | None = (session.get_config_variable("s3") or {}).get("addressing_style")
        except BotoCoreError as error:
            raise BadInput(f"AWS settings: {error}") from None
        self._provider: Any = None
        self._keys: Keys | None = None
        self._loaded_at = self._fresh_until = -float("inf")
        self._lock = asyncio.Lock()

    async def keys(self) -> Keys | None:
        """None when no provider has any."""
        if time.monotonic() > self._fresh_until:
            async with self._lock:
                if time.monotonic() > self._fresh_until:
                    await self._fetch(reload=self._loaded_at < 0)
        return self._keys

    async def renew(self, refused: Keys | None) -> bool:
        """Go through the providers again, as files and helpers may have new keys. True if they do."""
        async with self._lock:
            if self._keys == refused:
                if time.monotonic() - self._loaded_at < RELOAD_AT_MOST_EVERY:
                    return False
                await self._fetch(reload=True)
        return self._keys != refused

    async def _fetch(self, *, reload: bool) -> None:
        try:
            if reload:
                session = AioSession()
                if region := os.environ.get("AWS_REGION"):  # botocore reads only AWS_DEFAULT_REGION
                    session.set_config_variable("region", region)
                self._provider = await session.get_credentials()
                self._loaded_at = time.monotonic()
            frozen = self._provider and await self._provider.get_frozen_credentials()
        except (BotoConnectionError, HTTPClientError, CredentialRetrievalError) as error:
            raise Unavailable(f"cannot get AWS credentials: {error}") from None
        except (BotoCoreError, ClientError, RuntimeError, OSError, ValueError) as error:
            busy = isinstance(error, ClientError) and error.response["ResponseMetadata"]["HTTPStatusCode"] >= 500
            raise (Unavailable if busy else AccessDenied)(f"cannot get AWS credentials: {error}") from None
        self._keys = frozen and Keys(frozen.access_key.strip(), frozen.secret_key.strip(), (frozen.token or "").strip())
        self._fresh_until = time.monotonic() + REUSE_FOR
