"""Migrates a site file for each scheduler. The expected values are read off those files."""

import subprocess
from fnmatch import fnmatchcase

import pytest

from glideway.client import schedulers
from glideway.client.schedulers.launch import Launch
from glideway.client.settings import ClientSettings
from glideway.common.config.loader import load
from glideway.common.messages.glideins import Shape
from glideway.common.runner import Runner
from tests.support import ROOT, glideway

SITES = ROOT / "tests" / "fixtures" / "pyglidein"


@pytest.fixture(scope="module")
def migrated(tmp_path_factory):
    """The settings that `glideway migrate` prints for each file, by the file's name."""
    folder = tmp_path_factory.mktemp("migrated")
    for file in SITES.glob("*.config"):
        (folder / f"{file.stem}.toml").write_text(glideway("migrate", file).stdout)
    return {file.stem: load(ClientSettings, file) for file in folder.glob("*.toml")}


@pytest.mark.parametrize(
    ("scheduler", "site", "kinds", "old_pilot"),
    [
        ("slurm", "Alpha", ["small", "cards"], "glidein"),
        ("slurm", "Alpha", ["small", "cards"], "cards"),
        ("torque", "Beta", ["main"], "pilot.pbs"),
        ("lsf", "Gamma", ["main"], "pilots"),
        ("gridengine", "Delta", ["main"], "pilot_gpu"),
        ("htcondor", "Epsilon", ["main"], "env_wrapper.sh"),
    ],
)
def test_a_site_keeps_its_names_and_counts_its_old_pilots(
    migrated, scheduler, site, kinds, old_pilot
):
    settings = migrated[scheduler]
    assert (settings.scheduler, settings.site) == (scheduler, site)
    assert list(settings.glideins.partitions) == kinds
    patterns = settings.glideins.other_pilots
    assert any(fnmatchcase(old_pilot, pattern) for pattern in patterns)
    assert not any(fnmatchcase("analysis", pattern) for pattern in patterns)


@pytest.mark.parametrize(
    ("scheduler", "name", "caps", "hours", "size", "traits"),
    [
        ("slurm", "small", (400, 40, 20), 12, (8, 16000, 50000, 0), {"cpu_only"}),
        ("slurm", "cards", (10, 4, 2), 6, (16, 64000, 200000, 4), {"fixed", "gpu_only"}),
        ("torque", "main", (300, 30, 15), 36, (6, 18000, 60000, 0), {"cpu_only"}),
        ("lsf", "main", (200, 25, 5), 10, (4, 9000, 30000, 0), {"fixed", "arrays"}),
        ("gridengine", "main", (60, 12, 3), 30, (4, 20000, 100000, 2), {"fixed", "gpu_only"}),
        ("htcondor", "main", (900, 90, 45), 18, (2, 5000, 40000, 1), {"arrays"}),
    ],
)
def test_a_kind_keeps_its_caps_and_size(migrated, scheduler, name, caps, hours, size, traits):
    kind = migrated[scheduler].glideins.partitions[name]
    most = kind.sizing.largest
    assert (kind.max_total, kind.max_idle, kind.max_per_cycle) == caps
    assert kind.walltime == hours * 3600
    assert (most.cpus, most.memory_mb, most.disk_mb, most.gpus) == size
    flags = {flag for flag in ("cpu_only", "gpu_only", "arrays") if getattr(kind, flag)}
    assert flags | ({"fixed"} if kind.sizing.fixed else set()) == traits


@pytest.mark.parametrize(
    ("scheduler", "name", "arguments", "directives"),
    [
        ("slurm", "cards", "--account=physics", ["#SBATCH --qos=low"]),
        ("torque", "main", "-A physics",
         ["#PBS -l nodes=1:ppn=6:fast", "#PBS -l pmem=3000mb,vmem=18000mb",
          "#PBS -l walltime=36:00:00", "#PBS -q long"]),
        ("lsf", "main", "bsub",
         ["#BSUB -W 600/n1", "#BSUB -M 9000000", "#BSUB -n 4", '#BSUB -R "span[hosts=1]"',
          "#BSUB -q night"]),
        ("gridengine", "main", "-P physics",
         ["#$ -l h_rss=5000M", "#$ -l tmpdir_size=25000M", "#$ -l gpu=2", "#$ -pe multicore 4",
          "#$ -l h_rt=30:00:00", "#$ -l os=el9"]),
    ],
)  # fmt: skip
def test_the_largest_glidein_makes_the_sites_request(
    migrated, tmp_path, scheduler, name, arguments, directives
):
    settings = migrated[scheduler]
    kind = settings.glideins.partitions[name]
    most = kind.sizing.largest
    shape = Shape(most.cpus, most.memory_mb, most.disk_mb, most.gpus, int(kind.walltime))
    launch = Launch("glideway.a.b.c", kind, "", shape, 1, "true", tmp_path)
    text = schedulers.create(settings, Runner(1)).render(launch)
    subprocess.run(["bash", "-n"], input=text, text=True, check=True)
    command, *script = text.splitlines()
    assert arguments in command
    assert [line for line in script if line in directives] == directives


def test_queues_shell_lines_variables_and_log_uploads_carry_over(migrated):
    glideins = migrated["slurm"].glideins
    assert migrated["slurm"].interval == 120
    assert (glideins.queue_of("small"), glideins.queue_of("cards")) == ("batch", "gpu")
    assert glideins.setup == ["module load apptainer", "export CACHE=$SLURM_TMPDIR/cache"]
    assert glideins.environment == {"http_proxy": "http://proxy.example.org:3128"}
    assert glideins.scratch_dir == "$SLURM_TMPDIR"
    assert (glideins.s3.url, glideins.s3.bucket) == ("https://s3.example.org", "alpha-logs")


def test_an_htcondor_site_keeps_its_submit_lines_and_with_ssh_state_needs_no_server(migrated):
    settings = migrated["htcondor"]
    lines = ["accounting_group = physics", '+ProjectName = "physics"']
    assert settings.glideins.partitions["main"].directives == lines
    assert (settings.transport, settings.token_file) == ("none", None)
    assert settings.glideins.demand_file.name == "glidein_state"
