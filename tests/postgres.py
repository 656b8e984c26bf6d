"""A real PostgreSQL on loopback, from Debian's package or from the testbed."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.support import eventually, free_port

USER = "glideway"


def programs():
    found = list(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    assert found, "PostgreSQL is not installed; install Debian's package `postgresql`"
    return max(found, key=lambda path: float(path.parts[-3])).parent


class Postgres:
    """A cluster of its own. As a context manager it starts, and at the end is deleted.

    Unless it is `durable` it does not flush, which loses nothing while the machine stays up.
    With a `password`, it asks for that.
    """

    def __init__(self, *, durable=False, password=None):
        self.port, self.password, self.process = free_port(), password, None
        self.folder = Path(tempfile.mkdtemp(prefix="glideway-postgres-", dir="/tmp"))
        self._durable, self._schemas = durable, 0
        self._as_user = {"cwd": self.folder}
        if os.geteuid() == 0:  # which PostgreSQL refuses
            shutil.chown(self.folder, "nobody")
            self._as_user |= {"user": "nobody", "group": "nogroup", "extra_groups": []}
        # This order of text differs from SQLite's, as that of most real databases does.
        flags = [
            "--no-sync",
            "-E",
            "UTF8",
            "--locale=C",
            "--locale-provider=icu",
            "--icu-locale=en",
        ]
        if password:
            (file := self.folder / "password").write_text(password)
            file.chmod(0o644)
            flags += ["--auth=scram-sha-256", "--pwfile=password"]
        command = [programs() / "initdb", "-U", USER, *flags, "data"]
        done = subprocess.run(command, capture_output=True, text=True, **self._as_user)
        assert done.returncode == 0, done.stderr

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop(crash=True)
        shutil.rmtree(self.folder)

    def start(self):
        settings = {"listen_addresses": "127.0.0.1", "unix_socket_directories": ""}
        settings |= {"port": self.port, "fsync": self._durable, "max_connections": 200}
        settings |= {"dynamic_shared_memory_type": "mmap"}
        flags = [f"--{name}={value}" for name, value in settings.items()]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                [programs() / "postgres", "-D", "data", *flags], stderr=log, **self._as_user
            )
        eventually(lambda: self.process.poll() is not None or self._answers(), timeout=60)
        assert self.process.poll() is None, self.log
        return self

    def stop(self, *, crash=False):
        """Ends all sessions and stops. After a `crash`, the next start has to recover."""
        self.process.send_signal(3 if crash else 2)  # SIGQUIT and SIGINT
        self.process.wait(timeout=60)

    def url(self, schema="public", port=None):
        """Returns a value for the setting `database`. `port` may be that of a proxy."""
        place = f"{USER}@127.0.0.1:{port or self.port}/postgres"
        return f"postgresql://{place}?options=-csearch_path%3D{schema}"

    def new_url(self):
        """Returns the URL of an empty schema, which to Glideway is a database of its own."""
        self._schemas += 1
        self.query(f"CREATE SCHEMA test{self._schemas}")
        return self.url(f"test{self._schemas}")

    def connect(self, url=None):
        return psycopg.connect(url or self.url(), password=self.password, autocommit=True)

    def query(self, statement, url=None):
        with self.connect(url) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def _answers(self):
        try:
            return self.query("SELECT 1")
        except psycopg.OperationalError:
            return False
