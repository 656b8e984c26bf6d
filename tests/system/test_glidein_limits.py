"""A whole client on real Slurm: limits, maintenance, and what its glideins really hold."""

import pytest

from tests.support import eventually, glideway, write_command
from tests.system.htcondor import as_user
from tests.system.pilot import folder as folder
from tests.system.slurm import empty_queue, reserve, restored, run, squeue, wait_until_running

PARTITIONS = """\
PartitionName=DEFAULT Nodes=testbed DefMemPerCPU=100
PartitionName=half-day MaxTime=12:00:00
PartitionName=whole OverSubscribe=EXCLUSIVE
PartitionName=lean MaxMemPerCPU=300
PartitionName=old State=DRAIN Alternate=older
PartitionName=older State=INACTIVE Alternate=main
PartitionName=theirs AllowGroups=root"""


@pytest.fixture(scope="module", autouse=True)
def two_threads_a_core():
    with restored() as configure:
        configure(PARTITIONS, node="CoresPerSocket=8 ThreadsPerCore=2 RealMemory=32000")
        yield


class Site:
    """A client under cron, with demand for 20 jobs of one CPU."""

    def __init__(self, folder, server):
        self.folder, self.server = folder, server
        (folder / "demand.json").write_text('[{"memory": 1000, "count": 20}]')
        write_command(folder, "start.sh", "sleep 600")

    def configure(self, kinds, caps=""):
        tables = (f"[glideins.partitions.{name}]\n{lines}\n" for name, lines in kinds.items())
        (self.folder / "site.toml").write_text(f"""
            server = "{self.server.url}"
            site = "cedar"
            state_dir = "state"
            [glideins]
            start_script = "start.sh"
            demand_file = "demand.json"
            {caps}
            {"".join(tables)}
        """)

    def run(self, *command, check=True, **env):
        options = {"cwd": self.folder, "check": check, **as_user(**env)}
        return glideway(*command, "--config", "site.toml", **options)

    def cycle(self):
        self.run("client", "--once")

    def status(self):
        return glideway("status", "--server", self.server.url, "--site", "cedar").stdout


@pytest.fixture
def site(folder, start_server):
    yield Site(folder, start_server("--no-auth"))
    empty_queue()


def column(letter, *options):
    return run("squeue", "--noheader", "--array", f"--format=%{letter}", *options).split()


def test_kinds_that_could_never_start_are_named_and_the_others_go_on(site):
    causes = {"half-day": "MaxTime", "theirs": "AllowGroups", "closed": "closed", "no": "there is"}
    odd = {"odd": 'queue = "main"\ndirectives = ["#SBATCH --constraint=none"]'}
    site.configure(dict.fromkeys(causes, "") | odd | {"main": "max_total = 1"})
    doctor = site.run("doctor", check=False)
    site.cycle()
    assert (doctor.returncode, column("P")) == (1, ["main"])
    for text in doctor.stdout, site.status():
        for kind, cause in causes.items():
            lines = [line for line in text.splitlines() if f"of {kind} could never start" in line]
            assert cause in lines[0], text
    assert "Invalid feature" in next(x for x in doctor.stdout.splitlines() if "kind odd" in x)
    assert "--test-only" in next(x for x in doctor.stdout.splitlines() if "kind main" in x)


@pytest.mark.parametrize(
    ("kind", "cap", "held"),
    [
        ({"main": ""}, 4, [2, 2]),
        ({"lean": ""}, 9, [4, 4]),
        ({"whole": ""}, 40, [16, 16]),
        ({"lean": 'directives = ["#SBATCH --hint=nomultithread"]'}, 9, [8]),
    ],
)
def test_the_cap_bounds_what_slurm_hands_out(site, kind, cap, held):
    site.configure(kind, f"max_total_cpus = {cap}")
    site.cycle()
    assert len(squeue()) == len(held)
    wait_until_running(running := min(len(held), 16 // held[0]))
    site.cycle()
    assert len(squeue()) == len(held)
    assert list(map(int, column("C", "--states=RUNNING"))) == held[:running]


def test_a_kind_follows_the_alternates_of_a_draining_partition(site):
    site.configure({"old": "max_total = 1"})
    site.cycle()
    assert column("P") == ["main"]


def test_a_shortened_glidein_starts_before_maintenance(site):
    site.configure({"main": "max_total = 1"})
    try:
        reserve("repairs", "flags=maint", start="now+10minutes")
        site.cycle()
        assert (squeue(), "starts no glideins" in site.status()) == ([], True)
        run("scontrol", "update", "reservation=repairs", "starttime=now+120minutes")
        site.cycle()
        wait_until_running(1)
        assert column("l")[0].startswith("1:")
        assert "shortened to 1h" in site.status()
    finally:
        run("scontrol", "delete", "reservation=repairs")


def test_a_glidein_that_waits_for_ever_is_removed_and_not_replaced(site):
    site.configure({"half-day": "check_limits = false"})
    site.cycle()
    eventually(lambda: set(column("r")) == {"PartitionTimeLimit"}, timeout=60)
    for _ in range(2):
        site.cycle()
        assert squeue() == []
    assert "PartitionTimeLimit" in site.status()


def test_cancelling_from_outside_and_a_short_path(site, folder):
    site.configure({"main": 'max_total = 2\ndirectives = ["#SBATCH --begin=now+1hour"]'})
    site.cycle()
    run("scancel", squeue()[0])
    site.cycle()
    assert "was cancelled from outside" in site.status()
    assert "died early" not in site.status()

    for command in ("client", "--once"), ("stop",):
        assert site.run(*command, check=False, PATH=str(folder)).returncode == 1
    assert "does not show" in site.run("stop", "--scheduler", "local", check=False).stderr
    assert len(squeue()) == 2
    assert "Removed 2 glideins" in site.run("stop").stdout
