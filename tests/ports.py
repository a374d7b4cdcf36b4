"""Ports for servers that a test starts later, or stops and starts again."""

import contextlib
import random
import socket

# Below the range from which the kernel gives ports to outgoing connections, which could take one in the meantime.
_PORTS = range(20000, 30000)
_claims = []


def free_port():
    """No other test process gets it while this one lives."""
    for port in random.SystemRandom().sample(_PORTS, 100):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as claim:
            claim.bind(f"\0stoker-test-port-{port}")
            socket.create_server(("127.0.0.1", port)).close()
            _claims.append(claim.dup())
            return port
    raise RuntimeError("no free port")
