"""The expected values are read off the site files and pyglidein's submit.py, not off our output."""

import codecs
import json
import re
import tomllib
from fnmatch import fnmatchcase

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from glideway.client.migrate.convert import migrate
from glideway.client.migrate.render import as_toml
from glideway.client.schedulers.launch import Launch
from glideway.client.settings import ClientSettings
from glideway.common.allocation.sizing import size_for
from glideway.common.config.loader import load
from glideway.common.errors import ConfigError
from glideway.common.messages.glideins import Shape
from tests.support import glideway, shared_data

# file, kind, caps (total, idle, a round), hours, fixed or up to (CPUs, memory, disk, GPUs),
# the demand served, submit arguments
KINDS = """
PSU_cyberlamp gpu 100,50,2 12 fixed 2,20000,160000,1 gpu -A cyberlamp -l qos=cl_open -N glidein_gpu
T2_BE_IIHE highmem 10000,100,50 15 fixed 2,8192,20000,0 cpu -q highmem
T2_BE_IIHE gpu2 1,1,1 167 fixed 8,12000,900000,2 gpu -q gpu2
T2_BE_IIHE gpu6 48,1,2 167 fixed 24,64000,150000,6 gpu -q gpu6
aachen main 4,2,2 14 upto 1,4000,10000,0 cpu
aachen.gpu main 23,10,5 6 fixed 8,20000,100000,2 gpu
bartol main 100,1000,30 6 upto 12,24000,100000,0 cpu
bridges p100-shared 1000,10,10 48 fixed 16,60000,1000000,1 gpu --gres=gpu:p100:1
bridges k80-shared 1000,10,10 48 fixed 7,60000,100000,1 gpu --gres=gpu:k80:1
bridges p100 1000,10,10 48 fixed 32,120000,8000000,2 gpu --gres=gpu:p100:2
bridges k80 1000,10,10 48 fixed 28,120000,8000000,4 gpu --gres=gpu:k80:4
cedar single 2000,500,300 20 fixed 1,3800,4000,0 cpu --account=rpp-user3
cedar half 600,200,100 20 fixed 2,7600,8000,0 cpu --account=rpp-user3
cedar whole 300,60,60 20 fixed 4,15200,16000,0 cpu --account=rpp-user3
cedar singleGPU 1000,300,100 20 fixed 2,7600,8000,1 gpu --account=rpp-user3
illume-v2 singleGPU 100,20,10 20 fixed 2,16000,25000,1 gpu
illume-v2 halfGPU 50,10,5 20 fixed 4,64000,50000,2 gpu
illume-v2 wholeGPU 25,5,1 20 fixed 14,122800,100000,4 gpu
jasper main 2800,1000,100 14 upto 12,24000,100000,0 cpu
lido3_cpu main 100,1000,25 8 fixed 20,60000,800000,0 cpu -N 1 --exclusive -p med
lido_quad main 192,192,12 48 upto 8,59000,40000,0 cpu
mainz_gpu main 16,1000,16 18 upto 12,24000,100000,8 gpu
npx half 50,5,5 48 fixed 16,32000,320000,4 gpu
npx quarter 50,5,5 48 fixed 8,16000,160000,2 gpu
npx single 50,5,5 48 upto 1,4000,40000,1 gpu
osgconnect main 2000,1000,50 20 upto 1,3000,80000,0 cpu
phido_long main 100,1000,20 48 upto 4,15000,80000,0 cpu
thuneri3g1 main 1000,1000,150 20 upto 12,24000,100000,8 any
umd gpu 100,15,15 48 fixed 2,8000,80000,1 gpu
umd cpu 150,10,15 48 fixed 8,32000,160000,0 cpu
xsede_osg main 3000,1000,100 20 upto 1,2300,80000,0 cpu
xstream main 500,20,10 47 fixed 1,12000,320000,1 gpu
zeuthen k20 15,1000,16 24 fixed 2,8000,160000,2 gpu -l gpu_type=nvidia_tesla_k20m -w e \
    -N glidein_k20
zeuthen k80 11,1000,16 24 fixed 4,16000,160000,4 gpu -l gpu_type=nvidia_tesla_k80 -w e \
    -N glidein_k80
zeuthen p4 6,1000,16 24 fixed 6,96000,160000,6 gpu -l gpu_type=nvidia_tesla_p4 -l os=sl7 -w e \
    -N glidein_p4
zeuthen rawr 1,1000,16 24 fixed 1,16000,160000,1 gpu -l gpu_type=nvidia_geforce_gtx_1080_ti -w e \
    -N glidein_gtx
zeuthen cpu 1000,100,100 24 upto 16,8000,100000,0 cpu -w e -N glidein_cpu
zeuthen cpu-himem 156,100,100 24 upto 26,20000,100000,0 cpu -w e -N glidein_himem -l os=sl7
"""
# file: scheduler, the name of one of pyglidein's pilots, the number of the site's own directives
SITES = {
    "PSU_cyberlamp": ("torque", "glidein_gpu", 0),
    "T2_BE_IIHE": ("torque", "glidein.pbs", 0),
    "aachen": ("lsf", "IceCube.PyGlidein", 2),
    "aachen.gpu": ("lsf", "IceCube.GPU.PyGlidein", 3),
    "bartol": ("slurm", "glidein", 0),
    "bridges": ("slurm", "glidein", 1),
    "cedar": ("slurm", "glidein", 0),
    "illume-v2": ("htcondor", "env_wrapper.sh", 0),
    "jasper": ("torque", "submit.pbs", 0),
    "lido3_cpu": ("slurm", "glidein", 0),
    "lido_quad": ("torque", "glidein_quad.pbs", 1),
    "mainz_gpu": ("lsf", "[12]", 1),
    "npx": ("htcondor", "env_wrapper.sh", 0),
    "osgconnect": ("htcondor", "env_wrapper.sh", 6),
    "phido_long": ("torque", "glidein_long.pbs", 1),
    "thuneri3g1": ("htcondor", "env_wrapper.sh", 0),
    "umd": ("htcondor", "env_wrapper.sh", 1),
    "xsede_osg": ("htcondor", "env_wrapper.sh", 4),
    "xstream": ("slurm", "glidein", 1),
    "zeuthen": ("gridengine", "glidein_himem", 0),
}
SMALL = "[Glidein]\nsite = a\n[Cluster]\nscheduler = {}\n"


def real(name):
    return shared_data(f"pyglidein-configs/{name}.config")


def loaded(file, folder):
    (folder / "site.toml").write_text(as_toml(migrate(file)), encoding="utf-8")
    return load(ClientSettings, folder / "site.toml")


def written(folder, text):
    (folder / "old.config").write_text(text, encoding="utf-8")
    return folder / "old.config"


def request(kind, **job):
    shape = size_for(kind.sizing, replace(Shape(1, 1024, 1024, 0), **job))
    return Launch("tag", kind, "", shape, 1, "", None).directives([])


def notes(file):
    return {note.key: note for note in migrate(file).notes}


def test_every_real_file_is_covered():
    assert {file.stem for file in real("x").parent.glob("*.config")} == set(SITES)


@pytest.mark.parametrize("name", SITES)
def test_caps_sizes_walltimes_and_arguments_are_the_same(name, tmp_path):
    rows = []
    for label, kind in loaded(real(name), tmp_path).glideins.partitions.items():
        most = kind.sizing.largest
        rows.append(
            [
                *(name, label, f"{kind.max_total},{kind.max_idle},{kind.max_per_cycle}"),
                *(f"{kind.walltime / 3600:g}", "fixed" if kind.sizing.fixed else "upto"),
                f"{most.cpus},{most.memory_mb},{most.disk_mb},{most.gpus}",
                "gpu" if kind.gpu_only else "cpu" if kind.cpu_only else "any",
                *kind.submit_arguments,
            ]
        )
    assert rows == [row.split() for row in KINDS.splitlines() if row.startswith(f"{name} ")]


@pytest.mark.parametrize("name", SITES)
def test_scheduler_directives_and_old_pilots_are_the_same(name, tmp_path):
    scheduler, pilot, count = SITES[name]
    text = as_toml(migrate(real(name)))
    assert tomllib.loads(text)["scheduler"] == scheduler
    assert "glidein-simprod" not in text
    assert "[commands]" not in text
    glideins = loaded(real(name), tmp_path).glideins
    assert any(fnmatchcase(pilot, pattern) for pattern in glideins.other_pilots)
    assert not any(fnmatchcase("analysis", pattern) for pattern in glideins.other_pilots)
    lines = [re.sub(r"^custom_\w+ = ", "", s.strip()) for s in real(name).read_text().splitlines()]
    for label, kind in glideins.partitions.items():
        assert len(kind.directives) == count
        assert kind.directives == [line for line in lines if line in kind.directives]
        queue = "GPU-shared" if "shared" in label else "GPU"
        assert glideins.queue_of(label) == (queue if name == "bridges" else "")
        assert kind.arrays == (name in ("mainz_gpu", "thuneri3g1"))


@pytest.mark.parametrize(
    ("name", "kind", "job", "lines"),
    [
        ("PSU_cyberlamp", "gpu", {"gpus": 1},
         "#PBS -l nodes=1:ppn=2:gpus=1|-l pmem=20000mb|-l walltime=12:00:00"),
        ("T2_BE_IIHE", "gpu2", {"gpus": 1},
         "#PBS -l nodes=1:ppn=8|-l mem=12000mb|-l walltime=167:00:00"),
        ("jasper", "main", {"memory_mb": 5120},
         "#PBS -l nodes=1:ppn=3|-l pmem=1792mb|-l walltime=14:00:00"),
        ("lido_quad", "main", {"memory_mb": 10240},
         "#PBS -l nodes=1:ppn=2:quad|-l pmem=5376mb,vmem=10752mb|-l walltime=48:00:00|-q long"),
        ("phido_long", "main", {"memory_mb": 2560},
         "#PBS -l nodes=1:ppn=1|-l vmem=2688mb|-l walltime=48:00:00|-M user9@example.org -m a"),
        ("aachen", "main", {"memory_mb": 2560},
         "#BSUB -W 840|-M 2688|-n 1|-J IceCube.PyGlidein|-a openmp"),
        ("mainz_gpu", "main", {"memory_mb": 5120, "gpus": 1},
         "#BSUB -W 1080/j0001|-M 5376000|-n 1|-q icegpulong"),
        ("zeuthen", "k80", {"gpus": 1},
         "#$ -l h_rss=4000M|-l tmpdir_size=40000M|-l gpu=4|-pe multicore 4|-l h_rt=24:00:00"),
        ("zeuthen", "cpu", {"memory_mb": 5120},
         "#$ -l h_rss=5376M|-l tmpdir_size=1024M|-l h_rt=24:00:00"),
    ],
)  # fmt: skip
def test_the_request_is_the_same(name, kind, job, lines, tmp_path):
    prefix, options = lines.split(" ", 1)
    kind = loaded(real(name), tmp_path).glideins.partitions[kind]
    assert request(kind, **job) == [f"{prefix} {option}" for option in options.split("|")]


@pytest.mark.parametrize(
    ("header", "span"), [("-q icegpulong", "span[hosts=1]"), ("-R span[ptile=4]", "span[ptile=4]")]
)
def test_an_lsf_glidein_of_several_cpus_has_one_span(header, span, tmp_path):
    text = real("mainz_gpu").read_text().replace("#BSUB -q icegpulong", f"#BSUB {header}")
    kind = loaded(written(tmp_path, text), tmp_path).glideins.partitions["main"]
    assert re.findall(r"span\[.*?\]", "\n".join(request(kind, cpus=4, gpus=1))) == [span]


@pytest.mark.parametrize("name", SITES)
def test_a_key_that_changes_nothing_is_named(name, tmp_path):
    """Gives each key another value in turn: the settings must differ, unless a note names it."""
    lines, before = real(name).read_text().splitlines(), migrate(real(name))
    keys = {}
    for number, line in enumerate(lines):
        if line.startswith("["):
            section = line.strip()
        elif match := re.match(r"(\w+) *= *(.*?) *$", line):
            keys[f"{section} {match[1]}"] = number, match[1], match[2]
    for label in keys.keys() - {note.key for note in before.notes}:
        number, key, value = keys[label]
        other = {"True": "False", "False": "True"}.get(value, "77")
        changed = [*lines[:number], f"{key} = {other}", *lines[number + 1 :]]
        try:
            after = migrate(written(tmp_path, "\n".join(changed)))
        except ConfigError:
            continue
        assert after != before, label


def test_shell_lines_and_variables_keep_their_meaning(tmp_path):
    glideins = loaded(real("T2_BE_IIHE"), tmp_path).glideins
    assert glideins.setup == [". /swmgrs/icecubes/set_gpus.sh", "export GLIDEIN_PARROT_TMP=$TMPDIR"]
    assert glideins.environment == {"http_proxy": "http://proxy.wn.iihe.ac.be:3128"}
    assert glideins.scratch_dir == "$TMPDIR"
    assert loaded(real("illume-v2"), tmp_path).glideins.environment["GROUP"] == "Alberta[Mode]"
    assert loaded(real("PSU_cyberlamp"), tmp_path).interval == 60
    s3 = loaded(real("bridges"), tmp_path).glideins.s3
    assert (s3.url, s3.bucket) == ("https://s3.amazonaws.com", "pyglidein-logging-bridges")


def test_ssh_state_needs_no_server(tmp_path):
    settings = loaded(real("thuneri3g1"), tmp_path)
    assert (settings.transport, settings.token_file) == ("none", None)
    assert settings.glideins.demand_file == tmp_path.home() / "glidein_state"


def test_gpus_are_asked_for_only_when_wanted(tmp_path):
    [kind] = loaded(written(tmp_path, SMALL.format("pbs")), tmp_path).glideins.partitions.values()
    rest = ["#PBS -l pmem=1076mb,mem=1076mb", "#PBS -l walltime=20:00:00"]
    assert request(kind) == ["#PBS -l nodes=1:ppn=1", *rest]
    assert request(kind, gpus=2) == ["#PBS -l nodes=1:ppn=1:gpus=2", *rest]
    file = written(tmp_path, SMALL.format("slurm") + "[SubmitFile]\ngpu_submit = --gpus=k80:%%d")
    [kind] = loaded(file, tmp_path).glideins.partitions.values()
    assert set(request(kind, gpus=2)) - set(request(kind)) == {"#SBATCH --gpus=k80:2"}


@pytest.mark.parametrize(
    ("line", "key", "words"),
    [
        ("submit_command = ssh head sbatch -A x", "[Cluster] submit_command", "ssh head sbatch"),
        ("submit_command = sbatch -A $PROJECT", "[Cluster] submit_command", "shell syntax"),
        ("cpu_only = false", "[Cluster] cpu_only", "any text as true"),
        ("[Mode]\ndryrun = True", "[Mode] dryrun", "--dry-run"),
        ("[SubmitFile]\nexecutable = /a.sh", "[SubmitFile] executable", "pyglidein's pool"),
    ],
)
def test_what_needs_the_admin_is_a_todo(line, key, words, tmp_path):
    note = notes(written(tmp_path, SMALL.format("slurm") + line))[key]
    assert note.todo
    assert words in note.text


def test_the_command_prints_settings_and_notes_but_no_secret(tmp_path):
    text = """max_totl_jobs = 5
[Glidein]
address = http://me:hush@127.0.0.1/
[StartdLogging]
secret_key = hush
[SubmitFile]
custom_middle = module load a
    export API_TOKEN=hush
[CustomEnv]
DB_PASSWORD = hush
http_proxy = http://me:hush@127.0.0.1:3128
TOKEN_FILE = /a/b
"""
    file = written(tmp_path, SMALL.format("slurm") + text)
    plain, as_json = glideway("migrate", file), glideway("migrate", file, "--json").stdout
    assert "hush" not in plain.stdout + plain.stderr + as_json
    for key in ("max_totl_jobs", "address", "secret_key", "custom_middle", "DB_PASSWORD"):
        assert all(key in output for output in (plain.stdout, plain.stderr, as_json))
    both = json.loads(as_json)
    assert (both["toml"], both["settings"]) == (plain.stdout, tomllib.loads(plain.stdout))
    settings = load(ClientSettings, written(tmp_path, plain.stdout))
    assert settings.server == "wss://CHANGE-ME.invalid/jsonrpc"
    assert settings.glideins.setup == ["module load a"]
    assert settings.glideins.environment == {"TOKEN_FILE": "/a/b"}


def test_a_file_reads_the_same_however_it_was_saved(tmp_path):
    text = real("aachen").read_text().replace("max_total_jobs", "Max_Total_Jobs")
    text = text.replace("[Cluster]", "[cluster]").replace("\n", " \r\n\r\n")
    (tmp_path / "saved").write_bytes(codecs.BOM_UTF8 + text.encode())
    assert migrate(tmp_path / "saved").settings == migrate(real("aachen")).settings


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('site = "hush"', "line 1 comes before any"),
        ("[StartdLogging]\nsecret_key = hush", "scheduler is missing"),
        (SMALL.format("slrum"), "did you mean `slurm`"),
        (SMALL.format("slurm") + "hush", "line 5 is neither"),
        (SMALL.format("slurm") + "partitions = gpu", "has no section"),
        (SMALL.format("slurm") + "whole_node = True", "whole_node_cpus is missing"),
        (SMALL.format("slurm") + "max_total_jobs = hush", "must be a plain number"),
        (SMALL.format("slurm") + "max_total_jobs = -1", "max_total`: -1 is out of range"),
    ],
)
def test_a_bad_file_gets_a_clear_error(text, problem, tmp_path):
    with pytest.raises(ConfigError, match=problem) as refusal:
        migrate(written(tmp_path, text))
    assert "hush" not in str(refusal.value)


KEYS = [
    *("[Cluster]\n" + key for key in ("submit_command", "node_property", "prioritize_jobs", "x")),
    *("[Cluster]\n" + key for key in ("walltime_hrs", "partitions", "mem_per_core", "cpu_only")),
    *("[SubmitFile]\n" + key for key in ("custom_header", "gpu_submit", "mem_scale", "ref_host")),
    *("[Glidein]\nsite", "[Glidein]\ndelay", "[CustomEnv]\nA"),
    *("[CustomEnv]\n" + key for key in ("SITE", "GROUP", "RETIRETIME", "NOCLAIMTIME", "WALLTIME")),
    *("[CustomEnv]\n" + key for key in ("_condor_STARTD_ATTRS", "_condor_x")),
]
ODD = ["1e999", "0", "1.5", "[1]", "None", "{x}", "%d", "'\\ud800'", "'a\\nb'", "a\x1b\x7f", '"""']


@given(
    st.sampled_from(["pbs", "lsf", "uge", "slurm", "htcondor"]),
    st.dictionaries(st.sampled_from(KEYS), st.sampled_from(ODD) | st.text(max_size=9), max_size=3),
)
def test_any_file_is_refused_or_gives_settings_that_load(tmp_path, scheduler, values):
    text = SMALL.format(scheduler) + "".join(f"{key} = {value}\n" for key, value in values.items())
    try:
        migration = migrate(file := written(tmp_path, text))
    except ConfigError:
        return
    assert tomllib.loads(as_toml(migration)) == migration.settings
    assert loaded(file, tmp_path).glideins.partitions


def test_false_is_false_where_pyglidein_cannot_have_run_with_true(tmp_path):
    flags = "whole_node = false\ncpu_only = true\ngpu_only = no\n"
    file = written(tmp_path, SMALL.format("slurm") + flags)
    [kind] = loaded(file, tmp_path).glideins.partitions.values()
    assert (kind.sizing.fixed, kind.cpu_only, kind.gpu_only) == (False, True, False)
    for key in "whole_node", "gpu_only":
        assert (
            "read as false; pyglidein took any text as true" in notes(file)[f"[Cluster] {key}"].text
        )


def test_spaces_that_only_look_plain_are_made_plain(tmp_path):
    header = "[SubmitFile]\ncustom_header = #SBATCH\u00a0--account=phy\u200bsics"
    file = written(tmp_path, SMALL.format("slurm") + header)
    [kind] = loaded(file, tmp_path).glideins.partitions.values()
    assert list(kind.directives) == ["#SBATCH --account=physics"]
    assert "NO-BREAK SPACE, ZERO WIDTH SPACE" in notes(file)["[SubmitFile] custom_header"].text


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("[SubmitFile]\ncustom_header = #SBATCH \u2013account=a", "EN DASH"),
        ("[SubmitFile]\ncustom_header = #SBATCH -A <your account>", "placeholder"),
        ("[SubmitFile]\ncustom_header = #SBATCH -A a\\n#SBATCH -p b", "starts no new line"),
        ("[SubmitFile]\ncustom_header = #PBS -A a", "does not begin with #SBATCH"),
        ("[SubmitFile]\ncustom_header = #sbatch -A a", "does not begin with #SBATCH"),
        ("[SubmitFile]\ncustom_middle = module load a\n  #SBATCH -A a", "follows a command"),
        ("[CustomEnv]\nPROJECT = \u201cicecube\u201d", "QUOTATION MARK"),
        ("[SubmitFile]\nlocal_dir = /scratch ; fast", "part of the value"),
        ("max_idle_jobs = 0", "starts no glideins"),
    ],
)
def test_what_cannot_be_meant_gets_a_note(line, words, tmp_path):
    found = notes(written(tmp_path, SMALL.format("slurm") + line))
    assert [key for key, note in found.items() if words in note.text]
