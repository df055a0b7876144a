"""A throwaway PostgreSQL server for tests and benchmarks, on Linux and macOS."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, Self

import psycopg

__all__ = ["PostgresServer"]


class PostgresServer:
    """Use it with `with`. It needs `initdb` and `postgres` on PATH, and listens on loopback.

    The keywords are the server's settings.
    """

    def __init__(self, **settings: str) -> None:
        self._settings = {"listen_addresses": "127.0.0.1", "unix_socket_directories": ""} | settings
        self.password = secrets.token_hex(12)
        self.process: subprocess.Popen[Any] | None = None

    def __enter__(self) -> Self:
        self._folder = Path(tempfile.mkdtemp(prefix="olane-postgres-"))
        try:
            self._initialise()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(crash=True)
        shutil.rmtree(self._folder)

    def _initialise(self) -> None:
        (self._folder / "password").write_text(self.password)
        (self._folder / "password").chmod(0o644)  # the folder is private
        if os.geteuid() == 0:
            shutil.chown(self._folder, "nobody")
        options = "-D data -U olane -A scram-sha-256 --pwfile password -E UTF8 --no-locale -N"
        if self._spawn("initdb", *options.split()).wait():
            raise RuntimeError(f"initdb failed: {self.log()}")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port: int = probe.getsockname()[1]

    def _spawn(self, program: str, *arguments: str) -> subprocess.Popen[Any]:
        if not (path := shutil.which(program)):
            raise RuntimeError(f"PostgreSQL's {program} is not on PATH.")
        # PostgreSQL refuses to run as root.
        user: dict[str, Any] = {"user": "nobody", "extra_groups": []} if os.geteuid() == 0 else {}
        with (self._folder / "log").open("ab") as log:
            command = [os.path.realpath(path), *arguments]
            return subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log, **user)

    def log(self) -> str:
        return (self._folder / "log").read_text(errors="replace")

    def url(self, database: str = "postgres") -> str:
        return f"postgresql://olane:{self.password}@127.0.0.1:{self.port}/{database}"

    def new_database(self) -> str:
        """The URL of an empty database."""
        name = f"test_{secrets.token_hex(6)}"
        with psycopg.connect(self.url(), autocommit=True) as db:
            db.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def start(self) -> None:
        """Return when it takes connections."""
        settings = [f"--{name}={value}" for name, value in self._settings.items()]
        self.process = self._spawn("postgres", "-D", "data", "-p", str(self.port), *settings)
        deadline = time.monotonic() + 120
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                return psycopg.connect(self.url()).close()
            except psycopg.OperationalError:
                time.sleep(0.05)
        raise RuntimeError(f"PostgreSQL did not start: {self.log()}")

    def stop(self, *, crash: bool = False) -> None:
        """With `crash`, the commits that were not synced may be lost."""
        if self.process:
            self.process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
            self.process.wait()
            self.process = None
