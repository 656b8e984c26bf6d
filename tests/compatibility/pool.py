"""A server and a site that any version can run. They import nothing of Glideway's."""

import contextlib
import http.client
import json
import textwrap
from typing import NamedTuple

from tests.compatibility.versions import VersionDaemon
from tests.support import eventually, free_port, is_listening, write_command

SITE = "cedar"
PATIENCE = 60  # seconds


class Response(NamedTuple):
    status: int
    content_type: str
    text: str


class _Role:
    """A folder with a settings file, and the daemon that runs on it."""

    def __init__(self, folder):
        folder.mkdir()
        self.folder, self.config, self.daemon = folder, folder / "settings.toml", None
        self.flags = ["--config", self.config]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.daemon:
            self.daemon.kill()
            print(f"--- {self.daemon.log_file}\n{self.daemon.log}")
            assert "Traceback" not in self.daemon.log

    def _start(self, version, command, env):
        log = self.folder / f"{command}.log"
        self.daemon = VersionDaemon(version, log, [command, *self.flags], env).start()

    def stop(self):
        assert self.daemon.stop() == 0, self.daemon.log


class Server(_Role):
    """A server with tokens for an admin and for the site."""

    def __init__(self, folder, settings=""):
        super().__init__(folder)
        self.port = free_port()
        self.url = f"ws://127.0.0.1:{self.port}/jsonrpc"
        self.as_admin = ["--server", self.url, "--token-file", self.token_file("admin")]
        self.config.write_text(
            f'listen = "127.0.0.1:{self.port}"\nstate_dir = "state"\n'
            f"max_calls_per_second = 1000\n{settings}"
        )

    def token_file(self, role):
        return self.folder / f"{role}.token"

    def start(self, version, env=None):
        for name, role in (("root", "admin"), (SITE, "site")):
            if not self.token_file(role).exists():
                token = version.run("token", "add", name, "--role", role, *self.flags).stdout
                self.token_file(role).write_text(token)
        self._start(version, "server", env)
        process = self.daemon.process
        eventually(lambda: is_listening(self.port) or process.poll() is not None, PATIENCE)
        assert process.poll() is None, self.daemon.log

    def request(self, path, body=None, role="admin"):
        """Sends a GET, or a POST if there is a body. With the role None, it sends no token."""
        token = role and self.token_file(role).read_text().strip()
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        with contextlib.closing(connection):
            data = None if body is None else json.dumps(body).encode()
            connection.request("POST" if data else "GET", path, data, headers)
            reply = connection.getresponse()
            content_type = reply.headers.get_content_type()
            return Response(reply.status, content_type, reply.read().decode())

    def reply_to(self, method, params, role="admin"):
        call = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return json.loads(self.request("/jsonrpc", call, role).text)

    def call(self, method, role="admin", **params):
        reply = self.reply_to(method, params, role)
        assert "result" in reply, reply
        return reply["result"]

    def site_status(self):
        (status,) = self.call("status", site=SITE)["sites"]
        return status

    def history(self):
        reports = []
        while page := self.call("history", site=SITE, since=reports[-1]["time"] if reports else 0):
            reports += page
        return reports

    def set_demand(self, count):
        self.call("set_demand", needs=[{"shape": {"memory_mb": 500}, "count": count}])

    def wait_for_glideins(self, *, running, idle):
        def check():
            glideins = (self.site_status()["total"] or {}).get("glideins") or {}
            assert (glideins.get("running"), glideins.get("idle")) == (running, idle)
            return True

        eventually(check, PATIENCE)


class Site(_Role):
    """A site on `local` with room for two running glideins and three waiting ones."""

    def __init__(self, folder, server):
        super().__init__(folder)
        self.state_dir, self._server = folder / "state", server
        self._healthy, self._starts = folder / "healthy", folder / "starts"
        self._healthy.touch()
        script = f"echo >>'{self._starts}'; while [ -e '{self._healthy}' ]; do sleep 0.5; done"
        write_command(folder, "start.sh", f"{script}; exit 3")

    def __exit__(self, *error):
        self.fail_glideins()  # so that none outlives the test
        super().__exit__(*error)

    def start(self, version, transport="auto", env=None, glideins=""):
        settings = f"""
            server = "{self._server.url}"
            token_file = "{self._server.token_file("site")}"
            transport = "{transport}"
            site = "{SITE}"
            scheduler = "local"
            state_dir = "state"
            interval = 0.3
            local = {{ cpus = 2, memory = "8 GB" }}
            [glideins]
            start_script = "start.sh"
            {glideins}
            [glideins.partitions.main]
            max_idle = 3
        """
        self.config.write_text(textwrap.dedent(settings))
        self._start(version, "client", env)

    def fail_glideins(self):
        """Makes the running glideins, and all later ones, exit with an error."""
        self._healthy.unlink(missing_ok=True)

    def glideins_started(self):
        return self._starts.read_text().count("\n") if self._starts.exists() else 0
