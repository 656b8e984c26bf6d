"""The server's account, made as the manual and the container make it."""

import re
import subprocess

import pytest

from tests.support import ROOT
from tests.system.htcondor import condor

# In a mount namespace of its own. The last mounts are what the unit's ProtectHome=yes does.
SCRIPT = """
useradd $1 service && trap 'userdel service' EXIT
mkdir -p /var/lib/glideway && mount -t tmpfs tmpfs /var/lib/glideway
tokens=$(getent passwd service | cut -d: -f6)/.condor/tokens.d
install -d -o service "$tokens"
condor_token_create -identity reader@testbed -authz READ >"$tokens/pool"
chown service "$tokens/pool" && chmod 600 "$tokens/pool"
mount -t tmpfs tmpfs /home && mount -t tmpfs tmpfs /root
runuser -u service -- condor_token_list
"""


@pytest.mark.parametrize("source", ["docs/operator/guide.md", "deploy/Containerfile"])
def test_htcondor_finds_the_servers_token_while_homes_are_hidden(source):
    [options] = re.findall(r"useradd (.*?) glideway\b", (ROOT / source).read_text())
    command = "unshare", "--mount", "sh", "-ec", SCRIPT, "sh", options
    assert "reader@testbed" in condor(*command, cwd="/", stdin=subprocess.DEVNULL)
