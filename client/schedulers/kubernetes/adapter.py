"""Kubernetes, through kubectl. Pods are the jobs, and namespaces the partitions."""

import json
import os
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from glideway.client.glidein_settings import Kind
from glideway.client.schedulers.base import Scheduler
from glideway.client.schedulers.command import ours, rejected_if, writing_to
from glideway.client.schedulers.kubernetes import manifests, quotas
from glideway.client.schedulers.kubernetes import parse as pods
from glideway.client.schedulers.kubernetes.api import Api, answered, decode, is_refusal
from glideway.client.schedulers.kubernetes.last_words import saved_log
from glideway.client.schedulers.kubernetes.parse import (
    NodeObject,
    OddNode,
    OddPod,
    Pod,
    Thousandths,
)
from glideway.client.schedulers.kubernetes.settings import KubernetesSettings
from glideway.client.schedulers.launch import Launch
from glideway.client.schedulers.parsing import noting
from glideway.client.snapshot import Job, Limits, Snapshot, State
from glideway.common.allocation.tags import tag_prefix
from glideway.common.errors import SchedulerError
from glideway.common.runner import CommandError

LOGS_PER_CYCLE = 50
_LOG_TAIL = {"tailLines": 200, "limitBytes": 2**20}
_WHOLE_LOG = {"limitBytes": 2**24}  # by default, the kubelet keeps at most 10 MB of it
_ONLY_OURS = "this account may not list the pods of all namespaces: jobs and capacity are unknown"
_VOCABULARY = """
    kubectl config view minify o jsonpath cluster server context current-context client Kustomize
    get raw api v1 namespaces pods nodes limit continue labelSelector glideway glideway-tag glidein
    apiVersion kind items PodList NodeList Pod Node remainingItemCount
    metadata name generateName namespace uid resourceVersion generation creationTimestamp
    deletionTimestamp deletionGracePeriodSeconds labels annotations finalizers ownerReferences
    spec containers initContainers image command args env value resources requests limits overhead
    cpu memory ephemeral-storage nvidia com gpu restartPolicy Always OnFailure Never nodeName
    nodeSelector schedulerName schedulingGates priority priorityClassName activeDeadlineSeconds
    tolerations taints key operator Exists Equal effect NoSchedule PreferNoSchedule NoExecute
    unschedulable volumes volumeMounts mountPath securityContext
    status phase Pending Running Succeeded Failed Unknown reason message startTime qosClass
    Guaranteed Burstable BestEffort conditions type lastTransitionTime lastProbeTime
    lastHeartbeatTime Ready Initialized ContainersReady PodScheduled DisruptionTarget
    MemoryPressure DiskPressure PIDPressure NetworkUnavailable capacity allocatable
    containerStatuses initContainerStatuses state lastState waiting terminated startedAt
    finishedAt exitCode restartCount started Completed Error OOMKilled Evicted DeadlineExceeded
    Preempting PreemptionByScheduler EvictionByEvictionAPI DeletionByTaintManager DeletionByPodGC
    SchedulingGated ContainerCreating PodInitializing CrashLoopBackOff ErrImagePull
    ImagePullBackOff InvalidImageName CreateContainerConfigError CreateContainerError
    ErrImageNeverPull nominatedNodeName allocatedResources PodResizePending Infeasible Deferred
    resourcequotas limitranges ResourceQuotaList LimitRangeList hard used scopes scopeSelector
    Terminating NotTerminating NotBestEffort count min max default defaultRequest Container
    from Forbidden Unauthorized NotFound BadRequest Invalid Conflict Expired Timeout
    is cannot list resource in group at the scope You must be logged to connection was refused
"""


class Kubernetes(Scheduler):
    """Reads the pods and nodes of a cluster, and runs each glidein as one pod."""

    settings_class = KubernetesSettings
    walltime_step = 1
    options: KubernetesSettings
    vocabulary = _VOCABULARY
    commands = ("kubectl",)
    fixed_options = ("context", "namespace")
    has_arrays = False
    shares_files = False
    gains_nodes = True

    @classmethod
    def installed(cls) -> bool:
        """Whether kubectl is here and the environment names a cluster.

        ~/.kube/config does not count: on a laptop, it may name any cluster.
        """
        chosen = os.environ.get("KUBECONFIG") or os.environ.get("KUBERNETES_SERVICE_HOST")
        return bool(chosen and shutil.which("kubectl"))

    def read(self, ended_since: float | None) -> Snapshot:
        try:
            snapshot, taken = self._read_pods(self._pods("pods"))
        except CommandError as error:
            if not answered(error, "Forbidden"):
                raise
            snapshot, _ = self._read_pods(self._pods(f"{self._namespace_path}/pods"))
            snapshot.all_users = False
            snapshot.notes.append(_ONLY_OURS)
        else:
            with noting(snapshot.notes, "capacity is unknown"):
                self._add_nodes(snapshot, taken)
        with noting(snapshot.notes, "the namespace's quotas and limits are unknown"):
            self._add_limits(snapshot)
        return snapshot

    def render(self, launch: Launch) -> str:
        pod = json.dumps(manifests.pod(launch, self.options), indent=2)
        given = "".join(f"{path} and " for path in launch.inputs)
        return f"{pod}\n# Its Secret holds {given}this script:\n{manifests.script(launch)}"

    def submit(self, launch: Launch) -> str:
        """Creates the pod and then its Secret, which names the pod as its owner.

        The pod cannot start until the Secret exists.
        """
        manifest = manifests.pod(launch, self.options)
        data = manifests.secret_data(launch)
        pod = decode(self._create("pods", manifest), Pod)
        try:
            self._create("secrets", manifests.secret(launch, data, pod.metadata.uid))
        except SchedulerError:
            self._delete([pod])
            raise
        return pod.metadata.name

    def limits_for(self, kind: Kind, queue: str, snapshot: Snapshot) -> Limits:
        namespace = self.options.namespace
        if kind.queue not in (None, "", namespace):  # if unset, `queue` is only the kind's name
            return Limits(denied="kubernetes has no queues; remove the kind's `queue`")
        return super().limits_for(kind, namespace, snapshot)

    def test_submit(self, launch: Launch) -> str | None:
        """Sends the pod and its Secret as a dry run, which meets every check of the API server."""
        manifest, data = manifests.pod(launch, self.options), manifests.secret_data(launch)
        try:
            with rejected_if(lambda e: is_refusal(e) and not quotas.is_only_full(e.stderr)):
                uid = decode(self._dry_run("pods", manifest), Pod).metadata.uid
                self._dry_run("secrets", manifests.secret(launch, data, uid))
        except CommandError as error:
            if not quotas.is_only_full(error.stderr):
                raise
            return "it must wait for room in the namespace's ResourceQuota"
        return "the API server would accept it"

    def cancel_pending(self, jobs: Sequence[Job]) -> None:
        for about in (pod.metadata for pod in self._find(jobs) if pods.is_unstarted(pod)):
            path = f"{self._namespace_path}/pods/{about.name}"
            self._api.delete_unchanged(path, about.uid, about.resource_version)

    def remove(self, jobs: Sequence[Job]) -> None:
        self._delete(self._find(jobs))

    def retire_test(self, tag: str, kind: Kind, log_dir: Path) -> str | None:
        return f"test -s {manifests.RETIRE_FILE}"

    def ask_to_retire(self, jobs: Sequence[Job], log_dir: Path) -> None:
        tags, asked = sorted({job.label for job in ours(jobs)}), manifests.RETIRE_ANNOTATION
        self._api.annotate_pods(self.options.namespace, pods.TAG_LABEL, tags, f"{asked}=true")

    def tidy_up(self, snapshot: Snapshot, log_dir: Path) -> None:
        """Saves the logs of ended pods, and deletes those pods."""
        prefix = tag_prefix(self.settings.required_site())
        ended = [j for j in snapshot.jobs if j.state is State.ENDED and j.label.startswith(prefix)]
        found = [p for p in self._find(ended) if p.finished and not p.metadata.deletion_timestamp]
        deadline, fetched = time.monotonic() + self.runner.timeout, []
        for pod in found[:LOGS_PER_CYCLE]:
            name = f"{pod.metadata.labels[pods.TAG_LABEL]}.{pod.metadata.name}.log"
            with writing_to(log_dir):
                log_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
                (log_dir / name).write_text(self._log(pod), encoding="utf-8")
            fetched.append(pod)
            if time.monotonic() > deadline:
                break
        self._delete(fetched)

    @cached_property
    def _api(self) -> Api:
        return Api(self.runner, self.options.context)

    @property
    def _namespace_path(self) -> str:
        return f"namespaces/{self.options.namespace}"

    def _read_pods(self, listed: Iterable[Pod]) -> tuple[Snapshot, dict[str, Thousandths]]:
        """Returns a snapshot without nodes, and what the pods take of each node, by its name."""
        settings, now, jobs = self.settings, time.time(), []
        taken: dict[str, Thousandths] = defaultdict(Counter)
        obstacles: Counter[str | None] = Counter()
        odd = 0
        for pod in listed:
            asked = pods.requests(pod.spec, pod.status)
            odd += not pod.finished and not pods.is_readable(asked, self.options.gpu_resource)
            if (node := pod.spec.node_name or pod.status.nominated_node_name) and not pod.finished:
                taken[node].update(asked, pods=1000)  # one, in thousandths
            if pods.is_service(pod):
                continue
            job = pods.to_job(pod, asked, self.options, settings.tool_attribute, now)
            if job.own or not settings.own_jobs_only:
                jobs.append(job)
            if job.state is State.HELD and job.label.startswith(tag_prefix(settings.site)):
                obstacles[pods.obstacle(pod, now)] += 1
        notes = [f"glideins that cannot start: {n} in {why}" for why, n in obstacles.most_common()]
        partitions = {self.options.namespace: True}
        snapshot = Snapshot(time=time.time(), jobs=jobs, nodes=None, partitions=partitions)
        snapshot.notes, snapshot.default_partition = notes, self.options.namespace
        if odd:
            notes.append(f"pods whose size could not be read: {odd}")
        return snapshot, taken

    def _add_nodes(self, snapshot: Snapshot, taken: dict[str, Thousandths]) -> None:
        namespaces, nodes, odd = tuple(snapshot.partition_names()), [], 0
        for node in self._api.each("nodes", NodeObject, lambda j: decode(j, OddNode).as_node()):
            nodes.append(pods.to_node(node, taken[node.metadata.name], namespaces, self.options))
            size = pods.amounts(node.status.allocatable)
            odd += not pods.is_readable(size, self.options.gpu_resource)
        snapshot.nodes = nodes
        if odd:
            snapshot.notes.append(f"nodes whose size could not be read: {odd}")

    def _add_limits(self, snapshot: Snapshot) -> None:
        """Reads the quotas each time, since they also say how much of them is in use."""
        home, gpu = self._namespace_path, self.options.gpu_resource
        found = list(self._api.each(f"{home}/resourcequotas", quotas.Quota))
        quotas.keep_within(snapshot.nodes or [], found, gpu)
        ranges: list[quotas.LimitRange] = []
        with noting(snapshot.notes, "the namespace's LimitRanges are unknown"):
            listing = self._api.each(f"{home}/limitranges", quotas.LimitRange)
            ranges = self.rarely("limitranges", lambda: list(listing))
        snapshot.limits[self.options.namespace] = quotas.limits(found, ranges, gpu)

    def _pods(self, path: str, **query: object) -> Iterator[Pod]:
        return self._api.each(path, Pod, lambda item: decode(item, OddPod).as_pod(), **query)

    def _find(self, jobs: Sequence[Job]) -> list[Pod]:
        """Fetches these jobs' pods afresh. It finds only tagged pods in our namespace."""
        if not (wanted := {job.id for job in ours(jobs)}):
            return []
        tagged = self._pods(f"{self._namespace_path}/pods", labelSelector=pods.TAG_LABEL)
        return [pod for pod in tagged if pod.metadata.uid in wanted]

    def _create(self, collection: str, manifest: manifests.Manifest) -> str:
        with rejected_if(is_refusal):
            return self._api.create(f"{self._namespace_path}/{collection}", manifest)

    def _dry_run(self, collection: str, manifest: manifests.Manifest) -> str:
        return self._api.create(f"{self._namespace_path}/{collection}", manifest, dryRun="All")

    def _delete(self, pods: Iterable[Pod]) -> None:
        names = [pod.metadata.name for pod in pods]
        self._api.delete_pods(self.options.namespace, names)

    def _log(self, pod: Pod) -> str:
        path = f"{self._namespace_path}/pods/{pod.metadata.name}/log"
        part = _WHOLE_LOG if self.settings.glideins and self.settings.glideins.s3 else _LOG_TAIL
        try:
            fetched = self._api.get(path, container="glidein", **part)
        except CommandError as error:  # its node may be gone for good
            fetched = f"glideway: the pod's log could not be read: {error}\n"
        return saved_log(pod, fetched)
