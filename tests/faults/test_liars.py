import subprocess
import sys

from tests.faults.liars import STRIKES
from tests.support import ROOT


def test_a_site_that_lies_in_every_way_does_no_harm():
    command = [sys.executable, "-m", "tests.faults", "liars", "--rounds", "1"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("struck: ") == len(STRIKES)
