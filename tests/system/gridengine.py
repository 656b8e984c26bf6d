"""The testbed's Grid Engine: a cluster with two queues, and the commands that fill it."""

import os
import re
import subprocess
from collections import Counter

import pytest

from glideway.client.monitoring.metrics import summarize
from tests.support import eventually
from tests.system.htcondor import USER, as_user
from tests.system.htcondor import condor as run
from tests.system.pilot import AsPilot

PARALLEL = """pe_name smp\nslots 99\nuser_lists NONE\nxuser_lists NONE\nstart_proc_args NONE
stop_proc_args NONE\nallocation_rule $fill_up\ncontrol_slaves TRUE\njob_is_first_task FALSE
urgency_slots max\naccounting_summary FALSE\nqsort_args NONE\n"""


def configuration():
    host = re.search(r"complex_values.*", run("qconf", "-se", "testbed"))[0]
    return host, *(run("qconf", *flags.split()) for flags in ("-sc", "-sql", "-sq main", "-sconf"))


def qsub(*options, script="sleep 600"):
    words = ("qsub", "-terse", "-o", "/dev/null", "-j", "y", "-wd", "/tmp", *options)
    return run(*words, input=script, **as_user()).strip().partition(".")[0]


def qstat():
    """How many tasks are in each state, by qstat's own table."""
    lines = run("qstat", "-u", "*", "-g", "d").splitlines()[2:]
    return Counter(line.split()[4] for line in lines)


def patiently(command, *arguments):
    eventually(lambda: command(*arguments) or True, timeout=180, pause=0.5)


def sections(adapter):
    snapshot = adapter.read(None)
    assert snapshot.notes == []
    return summarize(snapshot)


@pytest.fixture
def qconf(folder):
    def load(flag, text):
        (folder / "global").write_text(text)  # for -Mconf, the file's name is the host's
        run("qconf", flag, folder / "global")

    return load


@pytest.fixture(autouse=True)
def cluster(qconf):
    """Adds a parallel environment, a second queue, and memory and GPUs as consumables."""
    before = _, complexes, _, main, settings = configuration()
    settings = settings.partition("\n")[2]
    memory = "h_vmem h_vmem MEMORY <= YES YES 500M 0\ngpu gpu INT <= YES YES 0 0"
    qconf("-Mc", re.sub(r"(?m)^h_vmem.*", memory, complexes))
    qconf("-Mconf", settings.replace("flush_time=00:00:15", "flush_time=00:00:01"))
    qconf("-Ap", PARALLEL)
    run("qconf", "-mattr", "queue", "pe_list", "smp", "main")
    second = run("qconf", "-sq", "main").replace("main", "side")
    qconf("-Aq", re.sub(r"(?m)^slots.*", "slots 4", second))
    run("qconf", "-rattr", "exechost", "complex_values", "slots=18,h_vmem=32G,gpu=4", "testbed")
    run("qmod", "-d", "side")
    yield
    if qstat():
        subprocess.run(["qdel", "-f", "-u", USER], capture_output=True)  # they may just have ended
    eventually(lambda: not qstat(), timeout=90)
    run("qconf", "-rattr", "exechost", "complex_values", "NONE", "testbed")
    # A parallel job that qstat no longer lists holds on to these until its host has reported.
    patiently(run, "qconf", "-dq", "side")
    qconf("-Mq", main)
    patiently(run, "qconf", "-dp", "smp")
    patiently(qconf, "-Mc", complexes)
    qconf("-Mconf", settings)
    assert configuration() == before


@pytest.fixture
def engine(folder):
    habits = {"TZ": "Asia/Tokyo", "SGE_LONG_QNAMES": "-1", "SECRET": "leak"}
    with AsPilot("gridengine", PATH=f"{folder}/bin:{os.environ['PATH']}", **habits) as adapter:
        yield adapter
