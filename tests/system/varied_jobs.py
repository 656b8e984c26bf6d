"""Seeded submit descriptions, in the forms that real users write."""

import random

from glideway.common.allocation.sizing import usable_time

WALLTIME = 4 * 3600  # of every kind that these jobs are tried on

# As (CPUs, MB of memory, MB of disk, GPUs). Few enough that each can have a worker of its size.
USUAL_SIZES = [(1, 500, 10, 0), (1, 512, 1024, 0), (2, 4000, 10, 0), (2, 4096, 10, 0)]
GPU_SIZES = [(1, 500, 10, 1), (1, 500, 10, 2)]
LARGE_SIZES = [(2, 4097, 10, 0), (5, 500, 10, 0), (1, 500, 2049, 0), (1, 500, 10, 3)]

REQUIREMENTS = [
    'GLIDEIN_Site == "CEDAR"',
    'GLIDEIN_Site =?= "CEDAR"',
    'TARGET.GLIDEIN_Site =!= "elm" && GLIDEIN_SiteResource is "main"',
    'regexp("^(oak|e)", GLIDEIN_Site, "i")',
    'stringListMember(GLIDEIN_ResourceName, "cedar,fir,pine")',
    'member(toUpper(Region), {"EU", "ASIA"})',
    'HAS_AVX2 || Region == "us"',
    "ifThenElse(isUndefined(Generation), false, Generation >= 3)",
    "Generation",
    "HAS_CVMFS_icecube_opensciencegrid_org",
    "TARGET.HAS_CVMFS_icecube_opensciencegrid_org =?= true || Speed > 2",
    "HAS_CVMFS_absent_example_org",
    "HAS_CVMFS_typo",
    "Speed * 2 >= MY.RequestCpus + 4",
    'OpSysAndVer == "CentOS7"',
    'OpSysName == "Debian" && OpSysMajorVer >= 11',
    'Arch == "ppc64le"',
    'versionGE(split(CondorVersion)[1], "9.0")',
    "Memory >= 4000",
    "TARGET.Memory > 2 * RequestMemory",
    "Cpus >= 3",
    "TotalSlotCpus == RequestCpus",
    "TotalMemory / TotalCpus < 1500",
    "Disk > 1500000",
    "TARGET.GPUs > 0",
    "PartitionableSlot",
    "GLIDEIN_ToDie - time() > 3600",
    "GLIDEIN_ToRetire > CurrentTime + 2 * 3600",
    "PYGLIDEIN_TIME_TO_LIVE > 5 * 3600",
    "GLIDEIN_Max_Walltime >= 7200",
    'regexp("A100", GPU_NAMES)',
    "false",
]
# From the settings alone, a worker is taken to lack what only its node can tell.
SHUNNING_THE_NODE = ["Speed is undefined", "HAS_CVMFS_icecube_opensciencegrid_org =!= true"]
GPU_DEMANDS = [
    "require_gpus = Capability >= 7.5",
    "require_gpus = Capability < 7.5",
    'require_gpus = regexp("V100|GTX", DeviceName) && !isUndefined(ECCEnabled)',
    "gpus_minimum_capability = 7.0",
    "gpus_maximum_capability = 2.0",
    "gpus_minimum_memory = 30GB",
    "gpus_minimum_memory = 1GB",
]
OTHER_LINES = [
    '+DESIRED_Sites = "cedar"',
    '+DESIRED_Sites = "ELM, Oak Ridge,fir , pine"',
    '+DESIRED_Sites = "cedars birch"',
    '+DESIRED_Sites = ""',
    '+UNDESIRED_Sites = "Cedar, oak ridge"',
    '+UNDESIRED_Sites = "ash elm"',
    "accounting_group = icecube",
    "accounting_group = cms",
    '+RequestOS = "el9"',
    '+RequestOS = "EL9"',
    '+RequestOS = "el8"',
    "+MaxRuntime = 600",
    f"+MaxRuntime = {usable_time(WALLTIME)}",
    f"+MaxRuntime = {WALLTIME}",
    "container_image = docker://registry.example.org/image",
    "container_image = /images/image.sif\ntransfer_container = false",
    "universe = docker\ndocker_image = image",
    "should_transfer_files = no",
    "+Urgent = true",
]


def varied_jobs(seed):
    """Yields each job's lines. Every form comes alone once, and then in random company."""
    rng = random.Random(seed)
    requirements = [f"requirements = {each}" for each in REQUIREMENTS + SHUNNING_THE_NODE]
    for size in USUAL_SIZES + GPU_SIZES + LARGE_SIZES:
        yield _requests(size)
    for line in requirements + OTHER_LINES:
        yield [*_requests(rng.choice(USUAL_SIZES)), line]
    for line in GPU_DEMANDS:
        yield from ([*_requests(size), line] for size in GPU_SIZES)
    for _ in range(60):
        size = rng.choice(USUAL_SIZES + GPU_SIZES * 2)
        lines = [*_requests(size), rng.choice(OTHER_LINES)]
        if rng.random() < 0.7:
            first, second = rng.sample(REQUIREMENTS, 2)
            lines.append(f"requirements = ({first}) {rng.choice(['||', '||', '&&'])} ({second})")
        if size[-1] and rng.random() < 0.5:
            lines.append(rng.choice(GPU_DEMANDS))
        yield [*lines, "accounting_group = icecube"] if rng.random() < 0.4 else lines


def _requests(size):
    cpus, memory, disk, gpus = size
    lines = [f"request_cpus = {cpus}", f"request_memory = {memory}", f"request_disk = {disk}M"]
    return [*lines, f"request_gpus = {gpus}"] if gpus else lines
