import json
import os
import subprocess
import time
from contextlib import suppress

import pytest


@pytest.fixture(autouse=True)
def clean_environment(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("OLANE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("OLANE_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


class NatsServer:
    def __init__(self, folder, settings):
        self._folder, self.port = folder, -1
        (folder / "settings").write_text(settings)
        self.start()

    @property
    def url(self):
        return f"nats://127.0.0.1:{self.port}"

    def start(self):
        options = f"-a 127.0.0.1 -p {self.port} -c settings -l log --ports_file_dir ."
        self.process = subprocess.Popen(["nats-server", *options.split()], cwd=self._folder)
        while self.process.poll() is None:
            for ports in self._folder.glob(f"*_{self.process.pid}.ports"):
                with suppress(ValueError):  # it is being written
                    self.ports = json.loads(ports.read_text())
                    self.port = int(self.ports["nats"][0].rpartition(":")[2])
                    return
            time.sleep(0.01)
        pytest.fail("nats-server did not start.")

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def start_server(tmp_path_factory):
    started = []

    def start(settings="debug: false"):
        started.append(NatsServer(tmp_path_factory.mktemp("nats"), settings))
        return started[-1]

    yield start
    for server in started:
        server.stop()


@pytest.fixture
def server(start_server):
    return start_server()
