"""A namespace and a bucket on the test cluster, for one run. `tests/cluster/harness/cluster run` sets the variables."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

from benchmarks.failure import RunFailed
from benchmarks.generated import Collection
from benchmarks.programs import CHECKOUT, output_of

Manifest = dict[str, Any]
_UPLOADS = 8
_SECRET = "s3-keys"


@dataclass(frozen=True)
class Cluster:
    image: str
    s3_endpoint: str
    s3_cluster_endpoint: str
    s3_access_key: str
    s3_secret_key: str

    @classmethod
    def from_environment(cls) -> "Cluster":
        values = [os.environ.get(f"STOKER_TEST_{field.name.upper()}", "") for field in fields(cls)]
        if not all(values) or not shutil.which("kubectl"):
            raise RunFailed("this needs the test cluster: run it under `tests/cluster/harness/cluster run`")
        return cls(*values)

    def secret(self) -> Manifest:
        keys = {"AWS_ACCESS_KEY_ID": self.s3_access_key, "AWS_SECRET_ACCESS_KEY": self.s3_secret_key}
        return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": _SECRET}, "stringData": keys}

    def dataset(self, name: str, bucket: str) -> Manifest:
        source = {"uri": f"s3://{bucket}", "endpoint": self.s3_cluster_endpoint, "secretRef": {"name": _SECRET}}
        spec = {"sources": [source]}
        return {"apiVersion": "stoker.dev/v1alpha1", "kind": "Dataset", "metadata": {"name": name}, "spec": spec}


@dataclass(frozen=True)
class Namespace:
    name: str

    def kubectl(self, *arguments: str, stdin: str = "", timeout: float = 300) -> str:
        return output_of(["kubectl", "--namespace", self.name, *arguments], stdin=stdin, timeout=timeout)

    def create(self, *manifests: Manifest) -> None:
        self.kubectl("create", "-f", "-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests}))


def install_stoker(cluster: Cluster) -> None:
    """As the cluster tests install it, so on a cluster that they have used this changes nothing."""
    repository, _, tag = cluster.image.rpartition(":")
    release = ["stoker", str(CHECKOUT / "charts/stoker"), "--namespace=stoker-system", "--create-namespace"]
    image = f"--set=image.repository={repository},image.tag={tag}"
    values = f"--values={CHECKOUT / 'tests/cluster/values.yaml'}"
    output_of(["helm", "upgrade", "--install", *release, values, image, "--wait", "--timeout=180s"], timeout=200)


@contextmanager
def own_namespace() -> Iterator[Namespace]:
    namespace = Namespace(f"benchmark-{secrets.token_hex(4)}")
    namespace.kubectl("create", "namespace", namespace.name)
    try:
        namespace.kubectl("wait", "--for=create", "serviceaccount/default", "--timeout=60s")
        yield namespace
    finally:
        namespace.kubectl("delete", "namespace", namespace.name, "--timeout=600s", timeout=620)


@contextmanager
def filled_bucket(cluster: Cluster, collections: Sequence[Collection]) -> Iterator[str]:
    # Imported here, since every loader process of the other benchmarks would pay for it.
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.session import Session

    client = Session().create_client(
        "s3",
        region_name="us-east-1",
        endpoint_url=cluster.s3_endpoint,
        aws_access_key_id=cluster.s3_access_key,
        aws_secret_access_key=cluster.s3_secret_key,
        config=Config(proxies={}, connect_timeout=5, retries={"max_attempts": 2}),
    )
    bucket = f"benchmark-{secrets.token_hex(4)}"

    def upload(collection: Collection, number: int) -> None:
        content = collection.content(number)
        client.put_object(Bucket=bucket, Key=collection.key(number), Body=b"".join(content.pieces(0, content.size)))

    try:
        client.create_bucket(Bucket=bucket)
        try:
            with ThreadPoolExecutor(_UPLOADS) as pool:
                for collection in collections:
                    list(pool.map(upload, [collection] * collection.count, range(collection.count)))
            yield bucket
        finally:
            for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket):
                if keys := [{"Key": each["Key"]} for each in page.get("Contents", [])]:
                    client.delete_objects(Bucket=bucket, Delete={"Objects": keys})
            client.delete_bucket(Bucket=bucket)
    except (BotoCoreError, ClientError) as error:
        raise RunFailed(f"the cluster's store failed: {error}") from None
