"""`glideway why` and `glideway demand` explain real jobs of a real pool."""

from tests.support import eventually, glideway, glideway_json
from tests.system.htcondor import USER, pool  # noqa: F401
from tests.system.loop import Loop


def test_each_job_gets_its_own_reason(pool, start_server, start_daemon, tmp_path):  # noqa: F811
    (tmp_path / "server.toml").write_text('demand_interval = 1\njob_constraint = "ForGlideins"')
    server = start_server("--collector", "127.0.0.1", "--config", tmp_path / "server.toml")
    loop = Loop(pool, server, start_daemon)
    # The kind may start no glideins, so every job stays as it is.
    loop.start_site("local", 'start = "TARGET.Project =!= 7"\nmax_per_cycle = 0')
    token = glideway("token", "add", "ann", "--role", "reader", "--state-dir", server.state_dir)
    reader = ("--server", server.url, "--token-file", loop.write("reader.token", token.stdout))
    reasons = {
        "request_cpus = 1": "max_per_cycle allows no more",
        "request_cpus = 64": "needs 64 CPUs, and the kind has at most 8 CPUs (`max_cpus`)",
        '+DESIRED_Sites = "oak"': 'DESIRED_Sites ("oak") does not name this site',
        "+Project = 7": "but the job's Project is 7",
        "requirements = HAS_CVMFS_typo": "no worker has been seen to test `HAS_CVMFS_typo`",
    }
    summaries = {
        "hold = true": "is held",
        "universe = local\nrequirements = false": "is in the local universe",
        "deferral_time = 4000000000": "is deferred until 2096",
        "universe = parallel\nmachine_count = 2": "is a parallel job",
        "+JobCoolDownExpiration = 4000000000": "is cooling down until 2096",
        "+ForGlideins = false": "outside the server's `job_constraint`",
        '+RequestGpus = "many"': "requests are not valid numbers",
    }
    jobs = {line: loop.submit(line, count=2) for line in reasons | summaries}

    def classes():
        answer = glideway("demand", *reader, "--json", check=False).stdout
        return answer.count('"example"') == len(reasons) and '"local"' in answer

    eventually(classes, timeout=60, pause=0.5)
    for line, reason in reasons.items():
        answer = glideway_json("why", jobs[line], *reader)
        [row] = answer["sites"]
        assert reason in row["reason"] and (row["site"], row["kind"]) == ("local", "main")
        assert answer["servable"] == row["can_run"] == (line == "request_cpus = 1")
    for line, summary in summaries.items():
        answer = glideway_json("why", f"{jobs[line]}.1", *reader)
        assert summary in answer["summary"] and not answer["servable"]

    rows = glideway_json("demand", *reader)
    [served] = [row for row in rows if row["sites"]]
    assert (served["sites"], served["users"]) == (["local"], {USER: 2})
    assert "1 site can run it" in glideway("why", served["example"], *reader).stdout
    assert f"none; jobs of {USER} (2), such as" in glideway("demand", *reader).stdout
    for job, cause in ("999999.0", "is not in any queue"), ("elm#1.0", "no schedd named elm"):
        assert cause in glideway("why", job, *reader, check=False).stderr

    site = ("--server", server.url, "--token-file", pool.folder / "local.token")
    assert "a reader's token" in glideway("why", "1.0", *site, check=False).stderr
    assert not any("sites" in row or "users" in row for row in glideway_json("demand", *site))
    loop.clients["local"].stop()
