"""What an HTCondor-CE is made of, in front of the testbed's Slurm. Import the `gateway` fixture.

It is a second HTCondor with a collector, a schedd and a job router, which runs jobs under another
account. It takes them only with a SciToken. The issuer has no server: its key is in the cache.
"""

import base64
import contextlib
import json
import os
import shutil
import sqlite3
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from tests.support import eventually
from tests.system.htcondor import condor, condor_q, configured

PORT = 9619
GATEWAY = f"condor testbed-ce@testbed testbed:{PORT}"
ACCOUNT = "gateway"
ISSUER = "https://issuer.invalid"
UNROUTED = "unrouted"  # a queue for which the gateway has no route, so jobs stay in its schedd

PROMPT = """
GRIDMANAGER_JOB_PROBE_INTERVAL = 2
GRIDMANAGER_RESOURCE_PROBE_INTERVAL = 2
GRIDMANAGER_CONTACT_SCHEDD_DELAY = 1
GRIDMANAGER_CONNECT_FAILURE_RETRY_COUNT = 0
C_GAHP_CONTACT_SCHEDD_DELAY = 1
PERIODIC_EXPR_INTERVAL = 2
"""
CONFIG = """
RELEASE_DIR = /usr
LIBEXEC = /usr/libexec/condor
LOCAL_DIR = {folder}
LOCK = $(LOCAL_DIR)/log
RUN = $(LOCAL_DIR)/log
DAEMON_LIST = MASTER COLLECTOR SCHEDD JOB_ROUTER
NETWORK_INTERFACE = 127.0.0.1
SHARED_PORT_PORT = {port}
COLLECTOR_HOST = testbed:{port}
# The schedd also reports to the pool, so the server finds the glideins in it.
SCHEDD.COLLECTOR_HOST = testbed:{port} 127.0.0.1:9618
SCHEDD_NAME = testbed-ce@testbed
SCHEDD_INTERVAL = 2
SCHEDD_MIN_INTERVAL = 1
UID_DOMAIN = users.testbed
QUEUE_SUPER_USER_MAY_IMPERSONATE = .*
ALLOW_READ = *
ALLOW_WRITE = {account}@* condor@* root@*
ALLOW_DAEMON = condor@* root@*
ALLOW_ADMINISTRATOR = condor@* root@*
SEC_DEFAULT_AUTHENTICATION_METHODS = SCITOKENS FS
SEC_READ_AUTHENTICATION_METHODS = SCITOKENS SSL FS
SEC_CLIENT_AUTHENTICATION_METHODS = FS
SEC_WRITE_AUTHENTICATION = REQUIRED
SEC_DEFAULT_ENCRYPTION = OPTIONAL
SEC_SCITOKENS_CACHE = {folder}/keys
SCITOKENS_SERVER_AUDIENCE = testbed:{port}
CERTIFICATE_MAPFILE = {folder}/users
AUTH_SSL_SERVER_CERTFILE = {folder}/host.pem
AUTH_SSL_SERVER_KEYFILE = {folder}/host.key

# As in HTCondor-CE, the sizes come from a job's own attributes, and its requests are overwritten.
JOB_ROUTER_POLLING_PERIOD = 1
JOB_ROUTER_USE_DEPRECATED_ROUTER_ENTRIES = false
JOB_ROUTER_SOURCE_JOB_CONSTRAINT = target.JobUniverse =?= 5
JOB_ROUTER_ROUTE_NAMES = Slurm
JOB_ROUTER_ROUTE_Slurm @=end
    REQUIREMENTS BatchQueue =!= "{unrouted}"
    UNIVERSE grid
    SET GridResource "batch slurm"
    DELETE PeriodicRemove
    EVALSET RequestCpus xcount ?: 1
    EVALSET remote_SMPGranularity xcount ?: 1
    EVALSET remote_NodeNumber xcount ?: 1
    EVALSET RequestMemory maxMemory ?: 2000
    EVALSET BatchRuntime 60 * (maxWallTime ?: 1440)
@end
"""


def _base64(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


class Gateway:
    def __init__(self):
        self.folder = folder = Path(tempfile.mkdtemp(prefix="gateway"))
        self.master = None
        if not Path("/home", ACCOUNT).exists():
            condor("/usr/sbin/useradd", "--create-home", ACCOUNT)
        # Debian's blahp has this in Python too old to run, and falls back on its own shell script.
        Path("/usr/libexec/blahp/slurm_status.py").unlink(missing_ok=True)
        for name in ("log", "spool", "execute", "keys/scitokens"):
            (folder / name).mkdir(parents=True)
        names = {"folder": folder, "port": PORT, "account": ACCOUNT, "unrouted": UNROUTED}
        (folder / "config").write_text(CONFIG.format(**names) + PROMPT)
        (folder / "users").write_text(f'SCITOKENS "{ISSUER},glideway" {ACCOUNT}\n')
        self.env = {**os.environ, "CONDOR_CONFIG": str(folder / "config")}
        self._make_keys()
        condor("chown", "-R", "condor", folder)
        folder.chmod(0o755)
        shutil.chown(folder / "host.key", "root")

    def _make_keys(self):
        names = "-subj", "/CN=testbed", "-addext", "subjectAltName=DNS:testbed,IP:127.0.0.1"
        files = "-keyout", "host.key", "-out", "host.pem"
        condor("openssl", "req", "-x509", "-noenc", *names, *files, cwd=self.folder)
        condor("openssl", "genrsa", "-out", "issuer.key", cwd=self.folder)
        modulus = condor("openssl", "rsa", "-in", self.folder / "issuer.key", "-modulus", "-noout")
        key = {"kty": "RSA", "alg": "RS256", "kid": "1", "e": "AQAB"}
        key["n"] = _base64(bytes.fromhex(modulus.partition("=")[2]))
        later = int(time.time()) + 86400
        cached = json.dumps({"jwks": {"keys": [key]}, "next_update": later, "expires": later})
        file = self.folder / "keys/scitokens/scitokens_cpp.sqllite"
        with contextlib.closing(sqlite3.connect(file)) as cache, cache:
            cache.execute("CREATE TABLE keycache (issuer text PRIMARY KEY, keys text)")
            cache.execute("INSERT INTO keycache VALUES (?, ?)", (ISSUER, cached))

    def token(self, subject="glideway", seconds=3600):
        """A signed token. The gateway gives an account only to the subject "glideway"."""
        now = int(time.time())
        claims = {"iss": ISSUER, "sub": subject, "aud": f"testbed:{PORT}", "ver": "scitoken:2.0"}
        claims |= {"iat": now, "nbf": now, "exp": now + seconds, "jti": str(time.time())}
        claims["scope"] = "condor:/READ condor:/WRITE"
        parts = {"alg": "RS256", "typ": "JWT", "kid": "1"}, claims
        text = ".".join(_base64(json.dumps(part).encode()) for part in parts)
        sign = "openssl", "dgst", "-sha256", "-sign", self.folder / "issuer.key"
        return f"{text}.{_base64(subprocess.check_output(sign, input=text.encode()))}\n"

    def start(self):
        self.master = subprocess.Popen(["/usr/sbin/condor_master", "-f"], env=self.env)
        listing = ["condor_status", "-schedd", "-af", "Name"]
        options = {"env": self.env, "capture_output": True}
        eventually(lambda: subprocess.run(listing, **options).stdout, timeout=90, pause=0.5)

    def stop(self):
        if master := self.master:
            master.send_signal(3)  # a fast shutdown, which leaves Slurm's jobs running
            master.wait(timeout=90)
            self.master = None

    def queue(self, *attributes, constraint="RoutedFromJobId is undefined && JobStatus != 3"):
        """The attributes of the jobs that were sent to it."""
        query = "-allusers", "-constraint", constraint, "-af", *attributes
        return condor("condor_q", *query, env=self.env).split()

    def close(self):
        """Leaves nothing in the pool's schedd or collector. `slurm_queue` empties Slurm."""
        self.stop()
        for flags in (), ("-forcex",):
            rm = "condor_rm", *flags, "-constraint", "JobUniverse == 9"
            subprocess.run(rm, capture_output=True)  # fails if there are none
        eventually(lambda: not condor_q("ProcId", constraint="JobUniverse == 9"), timeout=90)
        query = 'MyType = "Query"\nTargetType = "Scheduler"\nName = "testbed-ce@testbed"\n'
        query += 'Requirements = Name == "testbed-ce@testbed"\n'
        condor("condor_advertise", "INVALIDATE_SCHEDD_ADS", input=query)
        eventually(lambda: "-ce@" not in condor("condor_status", "-schedd", "-af", "Name"))
        shutil.rmtree(self.folder)


@pytest.fixture
def gateway():
    gateway = Gateway()
    with configured(f"{PROMPT}AUTH_SSL_CLIENT_CAFILE = {gateway.folder}/host.pem", "-schedd"):
        try:
            gateway.start()
            yield gateway
        finally:
            gateway.close()
