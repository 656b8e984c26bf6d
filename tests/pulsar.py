"""Galaxy's and Pulsar's files, and the message of Galaxy's producer script."""

import time

import yaml

FIELDS = {
    "total_detected_cpus": 64,
    "claimed_cpus": 24,
    "unclaimed_cpus": 40,
    "total_memory": 256000,
    "claimed_memory": 56000,
    "unclaimed_memory": 200000,
    "total_loadavg": ".52",
    "total_slots": 7,
    "total_gpu_slots": 2,
    "claimed_gpus": 1,
    "unclaimed_gpus": 1,
}


def producer_message(site, **changes):
    """A field that is changed to None is left out."""
    fields = {**FIELDS, "querytime": time.time(), "destinationd_id": site, **changes}
    text = ",".join(f"{name}={value}" for name, value in fields.items() if value is not None)
    return {"condor_metrics": f"htcondor_cluster_usage,classad='machine' {text}"}


def write_app(file, url, **options):
    file.write_text(yaml.safe_dump({"message_queue_url": url, **options}))
    return file


def write_job_conf(file, urls):
    """For each site S, the runner `pulsar_eu_S` and the destination `pulsar_S_tpv`."""
    runners = {f"pulsar_eu_{site}": {"amqp_url": url} for site, url in urls.items()}
    environments = {f"pulsar_{site}_tpv": {"runner": f"pulsar_eu_{site}"} for site in urls}
    content = {"runners": runners, "execution": {"environments": environments}}
    file.write_text(yaml.safe_dump(content, sort_keys=False))
    return file
