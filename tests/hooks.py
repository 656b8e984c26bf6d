"""Installs the Slurm hooks as an admin would: a copy, with the settings at its top changed."""

import re
import shlex
import sys

from tests.support import ROOT

EPILOG = ROOT / "deploy/slurm/epilog.sh"


def install_prolog(folder, **settings):
    text = (ROOT / "deploy/slurm/task-prolog.sh").read_text()
    for name, value in {"python": sys.executable, **settings}.items():
        (line,) = re.findall(rf"^{name}=.*", text, re.MULTILINE)
        text = text.replace(line, f"{name}={shlex.quote(str(value))}")
    (hook := folder / "task-prolog.sh").write_text(text)
    hook.chmod(0o755)
    return hook
