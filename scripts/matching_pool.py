"""A made-up pool for bench_matching.py: its jobs, its sites, and their workers' slots."""

import itertools
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from glideway.client.glidein_settings import GlideinSettings, Kind
from glideway.client.glideins.worker.profile import profile
from glideway.common.allocation.sizing import size_for
from glideway.common.allocation.tags import tag_prefix
from glideway.common.htcondor.expressions import to_literal
from glideway.common.messages.glideins import Cohort, Headroom, Offer, Shape, Supply

USERS = [f"user{number}" for number in range(10)]
GROUPS = ["icecube", "ligo", "dune", "cms"]
REPOSITORIES = [f"HAS_CVMFS_{group}_opensciencegrid_org" for group in GROUPS]
MISSPELT = "HAS_CVMFS_icecub_opensciencegrid_org"  # no worker has it
SYSTEMS = ["AlmaLinux9", "AlmaLinux8", "Ubuntu22"]
CAPABILITIES = [6.1, 7.0, 8.0, 9.0]
GLIDEINS_PER_NODE = 4
PARTS, SECONDS_PER_PART = 20, 12  # so each ad is renewed before the server takes it for dead
ADVERTISE = ["/usr/sbin/condor_advertise", "-tcp", "-multiple", "UPDATE_STARTD_AD"]


@dataclass
class Jobs:
    """One class. No two have the same shape, so a glidein's shape tells whom it is for."""

    shape: Shape
    group: str
    desired: list[str]
    undesired: list[str]
    repository: str | None
    capability: float | None
    system: str | None  # how the name of the operating system must begin
    bad_node: str | None

    def requirements(self):
        clauses = [
            self.repository and f"TARGET.{self.repository} =?= true",
            self.system and f'regexp("^{self.system}", TARGET.OpSysAndVer)',
            self.bad_node and f'TARGET.Machine =!= "{self.bad_node}"',
        ]
        return " && ".join(filter(None, clauses))

    def description(self, count):
        def site_list(names):
            return to_literal(",".join(names)) if names else "undefined"

        return f"""
            executable = /bin/true
            transfer_executable = false
            request_cpus = {self.shape.cpus}
            request_memory = {self.shape.memory_mb}
            request_disk = {self.shape.disk_mb}MB
            request_gpus = {self.shape.gpus or ""}
            require_gpus = {f"Capability >= {self.capability}" if self.capability else ""}
            requirements = {self.requirements()}
            accounting_group = {self.group}
            MY.DESIRED_Sites = {site_list(self.desired)}
            MY.UNDESIRED_Sites = {site_list(self.undesired)}
            MY.MaxRuntime = {self.shape.walltime or "undefined"}
            queue {count}
        """


@dataclass
class Site:
    name: str
    groups: list[str]  # whose jobs its policy takes
    repositories: list[str]
    capability: float
    system: str

    def runs(self, jobs):
        """Whether the site's workers match a class, size apart. No ClassAd is involved."""
        return (
            self.name in (jobs.desired or [self.name])
            and self.name not in jobs.undesired
            and jobs.group in self.groups
            and jobs.repository in (None, *self.repositories)
            and (jobs.capability or 0) <= self.capability
            and self.system.startswith(jobs.system or "")
        )

    def offers(self, chance):
        walltime = 3600 * chance.choice([12, 24, 48])
        kinds = {
            "cpu": Kind(walltime=walltime),
            "gpu": Kind(walltime=walltime, max_gpus=1, gpu_only=True),
            "node": Kind(walltime=walltime, cpus=32, memory=131_072, disk=409_600),
        }
        policy = f'stringListMember(TARGET.AcctGroup ?: "", "{",".join(self.groups)}")'
        settings = GlideinSettings(
            partitions=kinds, collector="127.0.0.1", start="" if self.groups == GROUPS else policy
        )
        return [
            Offer(
                name,
                kind.sizing,
                room=10,
                start_delay=60 * 60 ** chance.random(),
                priorities=tuple(kind.priorities),
                worker=profile(settings, self.name, name),
            )
            for name, kind in kinds.items()
        ]


def make_sites(count):
    chance = random.Random(1)
    return [
        Site(
            f"site{number}",
            GROUPS if number % 2 else chance.sample(GROUPS, 2),
            chance.sample(REPOSITORIES, chance.randint(1, 4)),
            chance.choice(CAPABILITIES),
            chance.choice(SYSTEMS),
        )
        for number in range(count)
    ]


def make_classes(count, sites):
    """A third list the sites that they want, and a tenth those that they shun.

    One in twenty shuns a node, and one in twenty matches no worker.
    """
    chance, names = random.Random(2), [site.name for site in sites]
    sizes = itertools.product([1, 2, 4, 8], range(512, 8193, 512), range(1024, 16_385, 1024))
    return [
        Jobs(
            Shape(*size, gpus=int(number % 5 == 0), walltime=3600 * chance.choice([0, 0, 2, 10])),
            chance.choice(GROUPS),
            chance.sample(names, chance.randint(1, min(30, len(names)))) * (number % 3 == 0),
            chance.sample(names, 3) * (number % 10 == 1),
            MISSPELT if number % 20 == 2 else chance.choice([None, None, *REPOSITORIES]),
            chance.choice(CAPABILITIES) if number % 5 == 0 else None,
            chance.choice([None, None, None, "AlmaLinux", *SYSTEMS]),
            f"cpu99.{chance.choice(names)}.invalid" if number % 20 == 3 else None,
        )
        for number, size in enumerate(chance.sample(list(sizes), count))
    ]


def make_supply(site, classes):
    """Each kind has glideins waiting for up to three of the classes that it runs."""
    chance = random.Random(site.name)
    offers, cohorts = site.offers(chance), []
    for offer in offers:
        shapes = [size_for(offer.sizing, jobs.shape) for jobs in classes if site.runs(jobs)]
        shapes = sorted(set(filter(None, shapes)))
        for shape in chance.sample(shapes, min(3, len(shapes))):
            cohorts.append(Cohort(offer.kind, shape, ((chance.randrange(600), 3),)))
    room = Headroom(1000, 10_000, 100)
    return Supply(ledger="l", serial=0, room=room, offers=offers, cohorts=cohorts)


def configure():
    """Keeps the jobs idle, and the schedd from counting them every two seconds, as tests want."""
    Path("/etc/condor/config.d/99-testbed-bench").write_text(
        "SCHEDD_INTERVAL = 300\nSCHEDD_MIN_INTERVAL = 5\nSUBMIT_SEND_RESCHEDULE = false\n"
    )
    run_as(["/usr/sbin/condor_reconfig", "-schedd"], "root", "")
    run_as(["/usr/sbin/condor_off", "-daemon", "negotiator"], "root", "")


def submit(classes, jobs_per_class):
    """Submits each class as a cluster, by the users in turn."""
    for user in USERS:
        subprocess.run(["/usr/sbin/useradd", user], check=True)
    descriptions = [jobs.description(jobs_per_class) for jobs in classes]
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(partial(run_as, ["condor_submit"]), itertools.cycle(USERS), descriptions))


class Workers:
    """The slots of all kinds in turn. They come in parts, each with the same share of free ones."""

    def __init__(self, sites, supplies, count, free_share):
        self._kinds = [(site, offer) for site in sites for offer in supplies[site.name].offers]
        self._count, self._free_share, self._chance = count, free_share, random.Random(3)

    def advertise(self):
        for part in range(PARTS):
            self._advertise(part)

    def keep_changing(self):
        """Renews one part after another, with other slots free than before."""
        for part in itertools.cycle(range(PARTS)):
            due = time.monotonic() + SECONDS_PER_PART
            self._advertise(part)
            time.sleep(max(0, due - time.monotonic()))

    def _advertise(self, part):
        numbers, ads = range(self._count * part // PARTS, self._count * (part + 1) // PARTS), []
        free = set(self._chance.sample(numbers, round(self._free_share * len(numbers))))
        for number in numbers:
            of_kind, kind = divmod(number, len(self._kinds))
            site, offer = self._kinds[kind]
            node = f"{offer.kind}{of_kind // GLIDEINS_PER_NODE}.{site.name}.invalid"
            ads.append(slot_ad(number, node, site, offer, number in free, self._chance))
        run_as(ADVERTISE, "pilot", "\n".join(ads))


def slot_ad(number, node, site, offer, is_free, chance):
    """A partitionable slot. Jobs have taken some of its cores or, unless `is_free`, all."""
    worker, size, now = offer.worker, offer.sizing.largest, int(time.time())
    started = now - chance.randrange(worker.lifetime - 1800)
    cpus = chance.randint(1, 4) * is_free
    has_free_gpu = bool(size.gpus) and is_free and chance.random() < 0.5
    values = worker.attributes | dict.fromkeys(site.repositories, True)
    values |= {
        "MyType": "Machine",
        "Name": f"slot1@glidein{number}@{node}",
        "Machine": node,
        "FileSystemDomain": node,
        "MyAddress": "<127.0.0.1:9>",
        "State": "Unclaimed",
        "Activity": "Idle",
        "PartitionableSlot": True,
        "NumDynamicSlots": chance.randint(1, 4),
        "Arch": "X86_64",
        "OpSys": "LINUX",
        "OpSysAndVer": site.system,
        "HasFileTransfer": True,
        "Cpus": cpus,
        "Memory": 128 * chance.randrange(4, 96),
        "Disk": 1024 * chance.randrange(1024, 50_000),
        "GPUs": int(has_free_gpu),
        "TotalSlotCpus": size.cpus,
        "TotalSlotMemory": size.memory_mb,
        "TotalSlotGPUs": size.gpus,
        "DaemonStartTime": started,
        "MyCurrentTime": now,
        "GlidewayTag": f"{tag_prefix(site.name, offer.kind)}{chance.randrange(20):010x}",
        "GlidewayId": f"glidein{number}",
        "GlidewayProfile": worker.id,
        "GlidewayRetireTime": started + worker.lifetime,
        "GLIDEIN_ToDie": started + worker.lifetime,
        "GLIDEIN_ToRetire": started + worker.accepts_for,
    }
    ad = {name: to_literal(value) for name, value in values.items()}
    ad |= {"Start": worker.start, "Requirements": "START"}
    if size.gpus:
        gpu = f"{number:08x}"
        ad["AvailableGPUs"] = f"{{ GPUs_GPU_{gpu} }}" if has_free_gpu else "{ }"
        ad[f"GPUs_GPU_{gpu}"] = (
            f'[ Id = "GPU-{gpu}"; DeviceUuid = "{gpu}"; Capability = {site.capability};'
            " GlobalMemoryMb = 16000 ]"
        )
    return "".join(f"{name} = {text}\n" for name, text in ad.items())


def run_as(command, user, text):
    done = subprocess.run(
        command, input=text, text=True, capture_output=True, cwd="/tmp", user=user
    )
    if done.returncode:
        raise SystemExit(f"{command[0]} failed: {done.stderr}")
