"""A glidein removes the scratch folders of dead ones, and no other folder."""

import contextlib
import os
import signal
import time

import pytest

from tests.client.glideins.test_job_script import node as node


@contextlib.contextmanager
def running(node):
    """A glidein with a token, and its scratch folder."""
    (token := node.folder / "pool.token").write_text("secret")
    code = "mkdir locked; touch locked/file; chmod 0 locked; echo $$; exec sleep 600"
    process = node.start(code, pool_token_file=token)
    child = int(process.stdout.readline())
    for name in ("job", "start"):  # bash still reads them, so the next glidein needs new files
        (node.folder / name).unlink()
    try:
        yield process, next(node.tmp.iterdir())
    finally:
        os.kill(child, signal.SIGKILL)
        process.communicate(timeout=60)


def next_glidein(node):
    return node.start("true").communicate(timeout=60)[0].decode()


@pytest.mark.parametrize("reaped", [True, False])
def test_a_killed_glideins_token_is_removed_and_a_live_ones_is_not(node, reaped):
    with running(node) as (process, scratch):
        assert "removing" not in next_glidein(node)
        process.kill()
        if reaped:
            process.wait()
        else:
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        assert (scratch / "given/tokens/pool").read_text() == "secret"
        assert f"removing {scratch}" in next_glidein(node)
        assert not list(node.tmp.iterdir())


def test_a_process_id_that_went_to_another_keeps_no_folder(node):
    with running(node) as (_, scratch):
        space, pid, start, deadline = (scratch / "owner").read_text().split()
        (old := node.tmp / "glideway.previous").mkdir()
        (old / "owner").write_text(f"{space} {pid} {int(start) - 1} {deadline}\n")
        next_glidein(node)
        assert list(node.tmp.iterdir()) == [scratch]


@pytest.mark.parametrize(
    "case", ["expired", "in time", "no owner", "garbled", "pipe", "link", "another account"]
)
def test_a_folder_of_another_node_goes_only_after_its_walltime(node, case):
    folder = node.tmp / "glideway.abcdefgh"
    real = node.folder / "elsewhere" if case == "link" else folder
    real.mkdir()
    (kept := node.folder / "kept").mkdir(mode=0o500)
    (real / "work").symlink_to(kept)
    deadline = int(time.time()) + (3600 if case == "in time" else -60)
    if case == "pipe":
        os.mkfifo(real / "owner")
    elif case != "no owner":
        (real / "owner").write_text("$(x)" * (case == "garbled") + f"0a-1.2 999999 5 {deadline}\n")
    if case == "link":
        folder.symlink_to(real)
    if case == "another account":
        if os.getuid():
            pytest.skip("only root can give a folder away")
        os.chown(folder, 12345, -1)
    assert "glideway-ending outcome=unknown code=0" in next_glidein(node)
    assert ((folder / "work").exists(), kept.stat().st_mode & 0o777) == (case != "expired", 0o500)
