"""Our verdicts on pairs of a job and a kind, against HTCondor's own on the kind's real worker.

The oracle is `condor_q -analyze`, which matches the whole job's ad with the whole slot's.
"""

import asyncio
import re
import shutil
from collections import Counter
from contextlib import closing
from functools import partial
from pathlib import Path

import classad2
import pytest

from glideway.client.glidein_settings import GlideinSettings, Kind
from glideway.client.glideins.worker import job_script
from glideway.client.glideins.worker.profile import profile
from glideway.client.settings import ClientSettings
from glideway.common.allocation.sizing import jobs_that_fit, size_for
from glideway.common.allocation.tags import new_tag
from glideway.common.messages.glideins import DOUBTFUL, NO, YES, Headroom, Offer, Supply
from glideway.server.matching.matchmaker import Matchmaker
from glideway.server.matching.seen_workers import SeenWorkers
from glideway.server.settings import ServerSettings
from glideway.server.sources.pool.demand import Pool as DemandSource
from glideway.server.storage.store import Store, StoreThread
from tests.support import eventually
from tests.system.htcondor import NEVER_STARTS, Pool, as_user, condor, slots
from tests.system.varied_jobs import SHUNNING_THE_NODE, WALLTIME, varied_jobs
from tests.system.worker import Glidein, Site

SEED = 1
REPOSITORY = Path("/cvmfs/icecube.opensciencegrid.org")  # the testbed's root is its own
GTX_480, V100, A100 = 1, 2, 4  # of the devices that condor_gpu_discovery can simulate

kind = partial(Kind, walltime=WALLTIME, max_cpus=4, max_memory=4096, max_disk=2048)
KINDS = {
    "cedar": kind(attributes={"Region": "eu", "HAS_AVX2": True, "Generation": 3}),
    "Oak Ridge": kind(cpus=4, memory=8192, os="el9", attributes={"Region": "us", "Generation": 0}),
    "elm": kind(memory_per_core=1500, max_memory=8192),
    "ash": kind(cpus=8, memory=4096, start='TARGET.AcctGroup =?= "icecube" || Urgent'),
    "fir": kind(gpu_only=True, max_gpus=2, attributes={"Region": "asia"}),
    "pine": kind(cpus=4, memory=8192, gpus=2, start='!regexp("^cms", AccountingGroup ?: "")'),
    "birch": kind(max_gpus=1, os="el8", start="TARGET.RequestMemory <= 4000"),
}
GPUS = {"fir": [V100, V100], "pine": [GTX_480, A100], "birch": [A100]}


class Bench:
    """Idle jobs that never start, and a real worker of each size that a kind would start."""

    def __init__(self, pool, state_dir):
        self.pool, self.state_dir, self.files = pool, state_dir, Site(pool)
        check = self.files.write("check", "#!/bin/sh\necho Speed = 2.5")
        own = {
            "cedar": {"cvmfs": [REPOSITORY.name, "absent.example.org"]},
            "elm": {"health_checks": [check], "accept_jobs_for": 3600},
            "fir": {"cvmfs": [REPOSITORY.name]},
        }
        self.settings = {site: self._settings(site, own.get(site, {})) for site in KINDS}
        self.offers = {
            site: Offer("main", KINDS[site].sizing, 1, worker=profile(settings, site, "main"))
            for site, settings in self.settings.items()
        }
        self.jobs = {f"{pool.submit(*job, NEVER_STARTS)}.0": job for job in varied_jobs(SEED)}
        # Of the jobs in one autocluster, condor_q would analyse only the first.
        ads = re.sub(r"(?m)^AutoCluster.*\n", "", condor("condor_q", "-allusers", "-long"))
        self.job_ads = self.files.write("jobs.ads", ads)
        self.tags = {}  # by site and size

    def _settings(self, site, own):
        return GlideinSettings(
            {"main": KINDS[site]},
            collector="127.0.0.1:9618",
            pool_token_file=self.files.token,
            scratch_dir=str(self.files.scratch),
            condor_config={"NETWORK_INTERFACE": "127.0.0.1", "UPDATE_INTERVAL": "5"},
            setup=[f"PATH={self.pool.folder}/release$SIMULATED_GPUS/sbin:$PATH"],
            **own,
        )

    def match(self):
        """What a new server makes of the pool as it is."""
        return asyncio.run(self._match())

    async def _match(self):
        source = DemandSource(ServerSettings(collector="127.0.0.1", demand_interval=1))
        with closing(StoreThread(Store(self.state_dir))) as store:
            matchmaker, results = Matchmaker(source, store, SeenWorkers({})), asyncio.Queue()
            for site, offer in self.offers.items():
                supply = Supply(ledger="l", serial=0, room=Headroom(9, 99, 9), offers=[offer])
                matchmaker.note_supply(site, supply)
            running = asyncio.create_task(matchmaker.run(results.put_nowait))
            async with asyncio.timeout(120):
                while len((matched := await results.get()).kinds) < len(KINDS):
                    pass
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)
        return matched

    def size(self, site, job):
        """The worker to try a job on. If the kind would start none, its largest must refuse."""
        return size_for(KINDS[site].sizing, job) or KINDS[site].sizing.largest

    def start_workers(self, jobs):
        for site, size in sorted({(site, self.size(site, job)) for site in KINDS for job in jobs}):
            tag = self.tags[site, size] = new_tag(site, "main")
            client = ClientSettings(site=site, glideins=self.settings[site])
            body, _ = job_script.render(client, "main", size, tag, shares_files=True)
            script = self.files.write(f"{tag}.sh", f"#!/bin/bash\n{body}")
            options = as_user(SIMULATED_GPUS=self._simulate(GPUS.get(site, [])[: size.gpus]))
            self.files.glideins.append(Glidein([script], script.with_suffix(".log"), **options))
        eventually(lambda: len(slots()) == len(self.tags), timeout=180, pause=1)

    def _simulate(self, devices):
        """Makes a copy of HTCondor that discovers these GPUs, and returns its name's ending."""
        name = "".join(map(str, devices))
        if not devices or (release := self.pool.folder / f"release{name}").exists():
            return name
        for folder in ("sbin", "libexec"):
            (release / folder).mkdir(parents=True)
        shutil.copy("/usr/sbin/condor_startd", release / "sbin")
        for program in ("sbin/condor_starter", "sbin/condor_procd", "bin"):
            (release / program).symlink_to(f"/usr/{program}")
        ids, lines = [], []
        for index, device in enumerate(devices):
            command = ("/usr/libexec/condor/condor_gpu_discovery", f"-simulate:{device},2")
            found = classad2.parseOne(condor(*command, "-properties", "-extra"))
            ids.append(found["DetectedGPUs"].split(", ")[index])
            own = ids[-1].replace("-", "_")
            lines.append(f"{own}={classad2.ClassAd({**found['Common'], **found[own]})!r}")
        output = "\n".join([f'DetectedGPUs="{", ".join(ids)}"', *lines])
        self.files.write(release / "libexec/condor_gpu_discovery", f"#!/bin/sh\necho '{output}'")
        return name

    def ask_htcondor(self, tag):
        """The ids of the jobs that match a worker, both ways."""
        only = ("-mconstraint", f'GlidewayTag == "{tag}"')
        table = condor("condor_q", "-allusers", "-analyze:summary", "-jobads", self.job_ads, *only)
        assert "for 1 slots" in table, table
        rows = re.findall(r"(?m)^(\d+\.0) .*?(\d) +(\d) +\S+ +\d +(\d) +\S+$", table)
        assert len(rows) == len(self.jobs), table
        return {job for job, suits, refuses, _ in rows if (suits, refuses) == ("1", "0")}

    def classes(self, matched):
        """Yields each class's index, the id of one of its jobs, and its need."""
        for index, each in enumerate(matched.reading.classes):
            yield index, each.example.rpartition("#")[2], each.need

    def pairs(self, matched):
        """Yields the site, a class's job, our verdict, and HTCondor's."""
        for site, offer in self.offers.items():
            runs, unknown = matched.outlook(site, offer)
            for index, job, need in self.classes(matched):
                ours = YES if runs >> index & 1 else DOUBTFUL if unknown >> index & 1 else NO
                theirs = job in self.matches[self.tags[site, self.size(site, need.shape)]]
                ours = ours if size_for(offer.sizing, need.shape) else NO
                yield site, self.jobs[job], ours, YES if theirs else NO


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    REPOSITORY.mkdir(parents=True)
    (REPOSITORY / "README").touch()
    with closing(Pool()) as pool:
        bench = Bench(pool, tmp_path_factory.mktemp("server"))
        try:
            bench.unseen = bench.match()
            bench.start_workers([need.shape for need in bench.unseen.demand.needs])
            bench.matches = {tag: bench.ask_htcondor(tag) for tag in bench.tags.values()}
            bench.learnt = bench.match()
            yield bench
        finally:
            for glidein in bench.files.glideins:
                glidein.process.terminate()
            for glidein in bench.files.glideins:
                glidein.process.wait(timeout=120)
            shutil.rmtree(REPOSITORY)
    eventually(lambda: not slots(), timeout=60)


def assert_agree(pairs):
    wrong = [f"{site}: we say {ours}: {job}" for site, job, ours, theirs in pairs if ours != theirs]
    assert not wrong, "\n".join(wrong)


def test_once_a_worker_is_seen_every_verdict_is_htcondors(bench):
    pairs = list(bench.pairs(bench.learnt))
    assert_agree(pairs)
    outcomes = Counter((site, theirs) for site, _, _, theirs in pairs)
    print(len(bench.jobs), "jobs,", len(bench.tags), "workers,", len(pairs), "pairs:", outcomes)
    assert min(outcomes[site, verdict] for site in KINDS for verdict in (YES, NO)) >= 10
    assert min(Counter(theirs for *_, theirs in pairs).values()) >= 200


def test_what_the_settings_alone_decide_is_right(bench):
    pairs = list(bench.pairs(bench.unseen))
    decided = [pair for pair in pairs if pair[2] != DOUBTFUL]
    shuns = {f"requirements = {each}" for each in SHUNNING_THE_NODE}
    assert_agree(pair for pair in decided if pair[2] == NO or shuns.isdisjoint(pair[1]))
    print(len(decided), "of", len(pairs), "decided")
    assert len(decided) > 0.7 * len(pairs)


def test_free_slots_cover_the_jobs_that_htcondor_matches_with_them(bench):
    free = bench.learnt.demand.free_slots
    assert sum(slot.count for slot in free) == len(bench.tags)
    wrong, total = [], 0
    for index, job, need in bench.classes(bench.learnt):
        fitting = [slot for slot in free if jobs_that_fit(slot.shape, need.shape)]
        ours = sum(slot.count for slot in fitting if slot.verdicts[index] == YES)
        if ours != (theirs := sum(job in jobs for jobs in bench.matches.values())):
            wrong.append(f"we count {ours} slots, and HTCondor {theirs}: {bench.jobs[job]}")
        total += ours * need.count
    assert not wrong, "\n".join(wrong)
    assert total == sum(map(len, bench.matches.values()))  # so a class's other jobs match alike


def test_a_worker_whose_gpus_are_busy_teaches_the_same(bench):
    running = [
        bench.pool.submit(
            *(f"request_gpus = {size.gpus}", "request_memory = 128", "request_disk = 10M"),
            f'requirements = GlidewayTag == "{tag}"',
        )
        for (_, size), tag in bench.tags.items()
        if size.gpus
    ]
    for cluster in running:
        bench.pool.wait_until_running(cluster)
    unused = ("condor_status", "-constraint", "PartitionableSlot && GPUs > 0", "-af", "Name")
    eventually(lambda: not condor(*unused), timeout=60)
    assert_agree(bench.pairs(bench.match()))
