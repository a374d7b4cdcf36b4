"""The manifests under test: those of examples/, with the test cluster's bucket, keys and images put in."""

import hashlib
import os

import yaml

from tests.cluster.kubectl import ROOT

BUCKET = "ml-data"
READ_ALL = "cd /data && find . -type f -exec sha256sum {} +"


def digests(files, prefix):
    """The lines that sha256sum prints for these files."""
    return {f"{hashlib.sha256(data).hexdigest()}  {prefix}/{path}" for path, data in files.items()}


def example(name):
    return list(yaml.safe_load_all((ROOT / "examples" / name).read_text()))


def secret(name="s3-keys", **overrides):
    manifest, _ = example("dataset.yaml")
    manifest["metadata"]["name"] = name
    manifest["stringData"].update(
        AWS_ACCESS_KEY_ID=os.environ["STOKER_TEST_S3_ACCESS_KEY"],
        AWS_SECRET_ACCESS_KEY=os.environ["STOKER_TEST_S3_SECRET_KEY"],
    )
    manifest["stringData"].update(overrides)
    return manifest


def dataset(name="imagenet", source=(), **spec):
    _, manifest = example("dataset.yaml")
    manifest["metadata"]["name"] = name
    manifest["spec"]["sources"][0]["endpoint"] = os.environ["STOKER_TEST_S3_CLUSTER_ENDPOINT"]
    manifest["spec"]["sources"][0].update(source)
    manifest["spec"].update(spec)
    return manifest


def preload_job(name="warm", **spec):
    (manifest,) = example("preload-job.yaml")
    return manifest | {"metadata": {"name": name}, "spec": {"dataset": "imagenet", **spec}}


def job():
    (manifest,) = example("job.yaml")
    container = manifest["spec"]["template"]["spec"]["containers"][0]
    container.update(image=os.environ["STOKER_TEST_BUSYBOX"], imagePullPolicy="Never")
    return manifest


def pod(name, datasets="imagenet:/data", **spec):
    """The example Job's pod, idle, with Stoker's image so that it has Python and the `stoker` command."""
    template = job()["spec"]["template"]
    template["spec"]["containers"][0].update(
        name="main", image=os.environ["STOKER_TEST_IMAGE"], command=["sh", "-c", "trap exit TERM; sleep 3600 & wait"]
    )
    annotations = {} if datasets is None else {"stoker.dev/datasets": datasets}
    metadata = {"name": name, "annotations": annotations}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"] | spec}
