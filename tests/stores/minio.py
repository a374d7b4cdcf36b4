"""A real MinIO on loopback.

with MinIO(tmp_path) as minio:
    minio.put("train/a.jpg", b"...")
    open_source(minio.config("train"))  # or run a command on minio.uri("train") with minio.env
"""

import http.client
import os
import shutil
import subprocess
import time
from urllib.parse import quote
from xml.etree import ElementTree

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from tests.ports import free_port
from tests.stores.s3 import ACCESS_KEY, SECRET_KEY, S3Access


class MinIO(S3Access):
    def __init__(self, folder, bucket="data"):
        self.folder = folder
        self.bucket = bucket
        self.port = free_port()
        self.endpoint = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        if not shutil.which("minio"):
            pytest.skip("minio is not installed")
        settings = {"MINIO_ROOT_USER": ACCESS_KEY, "MINIO_ROOT_PASSWORD": SECRET_KEY}
        command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{self.port}"]
        log = self.folder / "minio.log"
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [*command, "--certs-dir", self.folder / "minio-certs", self.folder / "minio-data"],
                env={"PATH": os.environ["PATH"], "HOME": str(self.folder), **settings}
                | {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"},
                stdout=output,
                stderr=output,
            )
        deadline = time.monotonic() + 60
        while True:
            try:
                self.request("PUT", f"/{self.bucket}")
                return self
            except OSError as error:
                if time.monotonic() > deadline or self._process.poll() is not None:
                    self.__exit__()
                    raise RuntimeError(f"MinIO did not start: {log.read_text()}") from error
                time.sleep(0.05)

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def put(self, key, data=b"", *, encoding=None):
        self.request("PUT", f"/{self.bucket}/{quote(key)}", data, {"Content-Encoding": encoding} if encoding else {})

    def delete(self, key):
        self.request("DELETE", f"/{self.bucket}/{quote(key)}")

    def contents(self, prefix=""):
        """Every object below a prefix, as another client sees it."""
        listing = self.request("GET", f"/{self.bucket}?list-type=2&prefix={quote(prefix, safe='')}")
        keys = [each.text for each in ElementTree.fromstring(listing).iterfind("{*}Contents/{*}Key")]
        return {key.removeprefix(prefix): self.request("GET", f"/{self.bucket}/{quote(key)}") for key in keys}

    def request(self, method, target, body=b"", headers=None):
        request = AWSRequest(method, self.endpoint + target, headers, body)
        S3SigV4Auth(Credentials(ACCESS_KEY, SECRET_KEY), "s3", "us-east-1").add_auth(request)
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            connection.request(method, target, body, dict(request.headers))
            response = connection.getresponse()
            answer = response.read()
        finally:
            connection.close()
        if response.status >= 300:
            raise OSError(f"{method} {target}: {response.status} {answer.decode()}")
        return answer
