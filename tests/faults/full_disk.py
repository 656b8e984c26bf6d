"""`scripts/faults --full-disk`. It mounts a tmpfs, so run it in a mount namespace of its own."""

import contextlib
import errno
import itertools
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from glideway.server.storage import reserve
from tests.faults.evidence import await_reports, count, settle
from tests.faults.world import MAX_TOTAL, World, wait_for
from tests.support import glideway


@contextlib.contextmanager
def small_disk():
    with tempfile.TemporaryDirectory() as folder:
        options = "size=32m,nr_inodes=2000"
        subprocess.run(["mount", "-t", "tmpfs", "-o", options, "small", folder], check=True)
        try:
            yield Path(folder)
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)


@contextlib.contextmanager
def _until_no_space():
    try:
        yield
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise


def fill_blocks(disk):
    with _until_no_space(), (disk / "filler").open("ab", buffering=0) as filler:
        while True:
            filler.write(bytes(1 << 16))


def fill_inodes(disk):
    with _until_no_space():
        for number in itertools.count():
            (disk / f"filler{number}").touch()


def make_room(disk):
    for file in disk.glob("filler*"):
        file.unlink()


def await_complaint(disk, part, since):
    def complained():
        fill_blocks(disk)  # SQLite frees some when it cuts its journal short
        return any("disk" in line for line in part.log[since:])

    wait_for(f"{part.folder.name} to name the disk", complained)


def fill_while_running(world, disk):
    for part, since in [(part, len(part.log)) for part in world.parts]:
        await_complaint(disk, part, since)
    make_room(disk)
    await_reports(*world.sites)
    return "all logged failed writes, and went on once there was room"


def fails_to_start(disk, part):
    """False if it got its lease, because another process freed a block at that moment."""

    def leases():
        return list(part.folder.glob("**/lock/[0-9]*"))

    def has_lease():
        return any(lease.stat().st_size for lease in leases())

    part.kill()
    for lease in leases():  # or the lock would reuse their blocks
        lease.unlink()
    (part.folder / reserve.FILE_NAME).unlink(missing_ok=True)
    fill_blocks(disk)
    since = len(part.log)
    part.start()
    wait_for("a start to fail", lambda: part.process.poll() is not None or has_lease())
    if has_lease():
        return False
    assert leases(), "it never came to its lease"
    await_complaint(disk, part, since)
    return True


def start_on_full_disk(world, disk):
    for part in world.parts:
        part.kill()
    for part in world.parts:
        assert any(fails_to_start(disk, part) for _ in range(5)), "the disk was never full"
    make_room(disk)
    world.start_server()
    for site in world.sites:
        site.start()
    await_reports(*world.sites)
    return "all named the disk, and started once there was room"


def stop_without_inodes(world, disk):
    site = world.sites[0]

    def states():
        return sorted(job.state for job in site.queue.read()[1])

    site.start()
    world.set_demand(100)
    wait_for("glideins", lambda: states().count("running") == 2 and len(states()) == MAX_TOTAL)
    site.kill()
    for command, left in [("retire", ["running"] * 2), ("stop", [])]:
        fill_inodes(disk)
        result = glideway(command, "--config", site.folder / "site.toml", check=False)
        assert result.returncode == 1, result.stdout
        assert "the order could not be written" in result.stderr, result.stderr
        assert "does not show" not in result.stderr, result.stderr
        wait_for(f"`{command}` to act: {result.stderr}", lambda left=left: states() == left)
        make_room(disk)
    return "`retire` and `stop` ended the glideins, and named the file"


def run(world, disk):
    await_reports(*world.sites)
    for fault in (fill_while_running, start_on_full_disk):
        world.set_demand(100)
        click.echo(f"struck: {fault(world, disk)}")
    settle(world)
    seen, harm = count(world)
    click.echo("".join(f"{n:>6} {what}\n" for what, n in [*seen.items(), *harm.items()]))
    assert not harm.total(), "harm was done"
    click.echo(f"struck: {stop_without_inodes(world, disk)}")


@click.command()
def main():
    """Run a real server and clients on a disk that fills. Exits with 1 on any harm."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with small_disk() as disk, contextlib.ExitStack() as stack:
        world = World(disk, stack)
        stack.callback(make_room, disk)
        try:
            run(world, disk)
        except AssertionError as error:
            for part in world.parts:
                click.echo(f"--- {part.folder.name}\n{''.join(part.log[-30:])}", err=True)
            raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
