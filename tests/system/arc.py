"""A real ARC in front of the testbed's Slurm. Import the `arc` fixture."""

import json
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest

from tests.support import eventually, is_listening, write_command
from tests.system import slurm
from tests.system.htcondor import condor, configured

PORT = 8443
GATEWAY = f"arc https://testbed:{PORT}/arex/rest/1.0"
ACCOUNT = "arcuser"  # whom ARC runs the jobs as: not the user who submits them
PUBLISHER = Path("/usr/share/arc/CEinfo.pl")  # it updates the states that ARC shows
SERVICES = ("arex", "arex-ws")  # the job manager, and its web interface
CONFIG = f"""
[common]
hostname = testbed
x509_host_cert = /etc/grid-security/testCA-hostcert.pem
x509_host_key = /etc/grid-security/testCA-hostkey.pem
[authgroup:glideins]
authtokens = glideway * * * *
[mapping]
map_to_user = glideins {ACCOUNT}:{ACCOUNT}
[lrms]
lrms = slurm main
slurm_use_sacct = no
slurm_wakeupperiod = 2
[arex]
loglevel = 2
wakeupperiod = 5
[arex/ws]
wsurl = https://testbed:{PORT}/arex
[arex/ws/jobs]
allowaccess = glideins
[infosys]
[infosys/glue2]
[infosys/cluster]
[queue:main]
[queue:closed]
"""
GRIDMANAGER = """
GRIDMANAGER_JOB_PROBE_INTERVAL = 2
GRIDMANAGER_RESOURCE_PROBE_INTERVAL = 3
GRIDMANAGER_RESOURCE_PROBE_DELAY = 1
GRIDMANAGER_CONTACT_SCHEDD_DELAY = 1
"""


def arcctl(*arguments):
    return condor("/usr/sbin/arcctl", *arguments)


def set_up():
    if not Path("/home", ACCOUNT).exists():
        condor("/usr/sbin/useradd", "--create-home", ACCOUNT)
        # One run at a time, or ARC's own could write older states over those of ours.
        real = PUBLISHER.rename(PUBLISHER.with_name("publish.pl"))
        write_command(PUBLISHER.parent, PUBLISHER.name, f'exec flock {real} {real} "$@"')
    Path("/etc/arc.conf").write_text(CONFIG)
    arcctl("test-ca", "init", "--force")  # the certificates of the installation expire
    arcctl("test-ca", "hostcert", "--force")
    how_to_trust = arcctl("test-jwt", "init", "--force")
    arcctl("deploy", "jwt-issuer", how_to_trust.split()[-1])
    for file in Path("/etc/arc.conf.d").iterdir():
        file.unlink()


def token(subject="glideway", seconds=86400):
    claims = json.dumps({"exp": int(time.time()) + seconds})
    return arcctl("test-jwt", "token", "--username", subject, "--claims", claims)


def slurm_jobs(states, columns="%i"):
    """A list of columns for each job that ARC has put into Slurm."""
    options = f"--user={ACCOUNT}", f"--states={states}", f"--format={columns}"
    return [line.split() for line in slurm.run("squeue", "--noheader", *options).splitlines()]


class Arc:
    def __init__(self):
        self.services = []

    def start(self):
        for name in SERVICES:  # each script ends by becoming the service
            command = [f"/usr/share/arc/arc-{name}-start", "--foreground"]
            self.services.append(subprocess.Popen(command, start_new_session=True))
        eventually(lambda: is_listening(PORT), timeout=120)
        self.stopped = threading.Event()
        self.publisher = threading.Thread(target=self.publish_states)
        self.publisher.start()

    def publish_states(self):
        """ARC shows new states once a minute, and has no setting for that."""
        command = [PUBLISHER, "--splitjobs", "--config", "/run/arched-arex.cfg"]
        while not self.stopped.wait(3):
            subprocess.run(command, capture_output=True, timeout=120)

    def stop(self):
        if self.services:
            self.stopped.set()
            self.publisher.join()
        while self.services:
            service = self.services.pop()
            os.killpg(service.pid, signal.SIGKILL)
            service.wait()


@pytest.fixture(scope="module")
def arc():
    set_up()
    arc = Arc()
    with configured(GRIDMANAGER, "-schedd"):
        try:
            arc.start()
            yield arc
        finally:
            arc.stop()
            slurm.run("scancel", f"--user={ACCOUNT}")
            eventually(lambda: not slurm.squeue(f"--user={ACCOUNT}"), timeout=90)
