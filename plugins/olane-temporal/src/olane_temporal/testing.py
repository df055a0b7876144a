"""Temporal's development server, for tests and benchmarks."""

import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

__all__ = ["temporal_server"]

_ALONE = "--disable-config-file", "--disable-config-env"
_SETTINGS = "frontend.enableServerVersionCheck=false", "frontend.namespaceRPS=100000"


@contextmanager
def temporal_server() -> Iterator[str]:
    """Give the `HOST:PORT` of a new server on loopback. It needs `temporal` on PATH."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = f"127.0.0.1:{port}"
    start = f"temporal server start-dev --headless --ip 127.0.0.1 --port {port}".split()
    start += [f"--dynamic-config-value={setting}" for setting in _SETTINGS]
    ask = [*f"temporal operator namespace describe -n default --address {address}".split(), *_ALONE]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen([*start, *_ALONE], stdout=log, stderr=log) as server,
    ):
        try:
            deadline = time.monotonic() + 120
            while subprocess.run(ask, capture_output=True).returncode:
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"Temporal did not start: {log.read().decode()}")
                time.sleep(0.2)
            yield address
        finally:
            server.kill()
