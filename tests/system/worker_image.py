"""Builds a container image from the testbed's own files, as there is no registry.

It has only what the manual asks for: bash, coreutils and HTCondor, with their libraries.
"""

import hashlib
import io
import json
import re
import subprocess
import tarfile
from pathlib import Path

DAEMONS = ("startd", "starter", "procd")
ACCOUNTS = {
    "etc/passwd": "root:x:0:0::/root:/bin/bash\nnobody:x:65534:65534::/nonexistent:/bin/false\n",
    "etc/group": "root:x:0:\nnogroup:x:65534:\n",
}


def output(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout


def files():
    listed = output("dpkg", "--listfiles", "bash", "coreutils").split()
    programs = [name for name in listed if re.match(r"/usr/s?bin/", name)]
    programs += [f"/usr/sbin/condor_{name}" for name in DAEMONS] + ["/usr/bin/condor_status"]
    return {*programs, *re.findall(r"(/\S+) \(0x", output("ldd", *programs))}


def add(archive, name, content=b"", **fields):
    entry = tarfile.TarInfo(name)
    for field, value in {"size": len(content), **fields}.items():
        setattr(entry, field, value)
    archive.addfile(entry, io.BytesIO(content))


def layer():
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for name in sorted(files()):
            add(archive, name.lstrip("/"), Path(name).read_bytes(), mode=0o755)
        for name, text in ACCOUNTS.items():
            add(archive, name, text.encode())
        add(archive, "bin", type=tarfile.SYMTYPE, linkname="usr/bin")
        add(archive, "tmp", type=tarfile.DIRTYPE, mode=0o1777)
    return packed.getvalue()


def write(file, name):
    """Writes the image as `docker save` does. Its own command lets it be the pause image too."""
    content = layer()
    config = {
        "os": "linux",
        "architecture": output("dpkg", "--print-architecture").strip(),
        "config": {"Cmd": ["sleep", "infinity"], "Env": ["PATH=/usr/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(content).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
    with tarfile.open(file, "w") as archive:
        add(archive, "layer.tar", content)
        add(archive, "config.json", json.dumps(config).encode())
        add(archive, "manifest.json", json.dumps(manifest).encode())
