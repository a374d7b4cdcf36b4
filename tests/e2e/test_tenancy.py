"""Sharing a dataset, and TLS between workers."""

import subprocess

from tests.e2e.mounts import MIB, epoch, fill, stoker
from tests.polling import until


def test_a_guest_reads_the_one_cached_copy_and_nothing_more_until_it_is_unshared(cluster, s3, tmp_path):
    files = fill(s3, 10, 1000)
    cluster.dataset(aliases=("guest",))
    (node,) = cluster.start(1)
    guest = node.mount(dataset="guest")
    epoch(node.mount(), files)
    epoch(guest, files)
    assert (s3.count("GET"), guest.status()["name"]) == (10, "guest")
    for command in ("free", "refresh"):
        done = stoker(command, guest.path)
        assert (done.returncode, "shared read-only" in done.stderr) == (1, True)
    cluster.change(aliases=())
    guest.expected_log = "has no Dataset guest"
    until(lambda: stoker("status", guest.path).returncode, 60)
    assert "has no Dataset guest" in stoker("mount", "guest", tmp_path / "mnt", "--worker", node.socket).stderr


def certificates(folder):
    folder.mkdir()
    options = ["-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-subj", "/CN=peers"]
    command = ["openssl", "req", *options, "-keyout", "tls.key", "-out", "tls.crt"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True, timeout=30)
    (folder / "ca.crt").write_bytes((folder / "tls.crt").read_bytes())
    return str(folder)


def test_with_tls_only_workers_with_the_certificate_are_peers(cluster, s3, tmp_path):
    files = fill(s3, 40, 1000) | fill(s3, 1, 30 * MIB, "large")
    cluster.processes = 2
    owner, (member, stranger, plain) = cluster.add()[0], cluster.add(3, weight=0)
    owner.tls_dir = member.tls_dir = certificates(tmp_path / "ours")
    stranger.tls_dir = certificates(tmp_path / "theirs")
    for node in cluster.nodes:
        node.start()
        node.wait_until_serving()
    for node in (member, stranger, plain):
        epoch(node.mount(), files)
    assert (member.status()["peerBytes"], member.status()["fetches"]) == (sum(map(len, files.values())), 0)
    assert stranger.status()["peerBytes"] == plain.status()["peerBytes"] == 0
