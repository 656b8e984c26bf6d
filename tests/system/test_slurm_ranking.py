"""`rank` heeds the limits and the maintenance of a real Slurm."""

from tests.support import glideway, glideway_json
from tests.system import slurm


def test_rank_knows_what_slurm_would_refuse_or_put_off(start_server, tmp_path):
    server = start_server("--no-auth")
    client = "--site", "cedar", "--scheduler", "slurm", "--state-dir", tmp_path / "cedar"

    def rank(walltime):
        return glideway_json("rank", "--dry-run", "--server", server.url, "--walltime", walltime)

    slurm.reserve("repairs", "flags=maint", start="now+30minutes", minutes=600)
    try:
        glideway("client", "--once", "--server", server.url, *client)
        [excluded] = rank("72h")["excluded"]
        assert "MaxTime allows 1d 00h at most" in excluded["reason"]
        [long], [short] = rank("2h")["ranked"], rank("10m")["ranked"]
        assert long["wait"]["p50"] > 10 * 3600 > 600 > short["wait"]["p50"]
        assert not slurm.allocate("--time=120")
        slurm.release(slurm.allocate("--time=10"))
    finally:
        slurm.empty_queue()
        slurm.run("scontrol", "delete", "reservation=repairs")
