"""A report log to feed sinks from, and listeners that can be stopped at a chosen moment."""

import contextlib
import socket
import threading
import time
import uuid

from glideway.common.config.units import Address
from glideway.common.messages.report import QueueMetrics, Report, Section
from glideway.common.messages.usage import Activity, GlideinRecord, Work
from glideway.common.storage.usage import UsageTables
from glideway.common.usage import booking, queries
from glideway.server.storage.store import SiteRecord
from glideway.server.usage.totals import Totals
from tests.full_report import full_report
from tests.support import free_port


def section(**metrics):
    return Section(jobs=QueueMetrics(**{"running": 0, "idle": 0, **metrics}))


def report(age=0, partitions=None, **metrics):
    return Report(
        id=uuid.uuid4().hex,
        time=time.time() - age,
        total=section(**metrics),
        partitions=partitions or {},
    )


def append(store, site, *reports):
    store.append([(SiteRecord(site, each), each) for each in reports], time.time())


def glidein(name, started, hours, **fields):
    """It has 4 CPUs and a GPU. Of its core-hours, 1/2 complete, 1/4 are killed and 1/10 start it.

    With `hours` of None, it still runs.
    """
    fields = {"kind": "cpu", "cpus": 4, "gpus": 1, "walltime": 3 * 86400, **fields}
    record = GlideinRecord(id=name, submitted=started, started=started, **fields)
    if hours is not None:
        length = hours * 3600
        work = [Work(length / 2, length, 4, "completed"), Work(length / 4, length / 2, 4, "killed")]
        record.ended, record.activity = started + length, Activity(length / 10, work)
    return record


class UsageBook:
    """A server's usage tables and totals, at times that the test chooses."""

    def __init__(self, store):
        self.store = store
        with store.transaction() as database:
            self.totals = Totals(UsageTables(database))

    def add(self, site, record, now):
        with self.store.transaction() as database:
            done = booking.add_records(UsageTables(database), site, [record], now, 0)
        assert not done.notes
        self.totals.update(done)

    def rows(self, query, now):
        with self.store.transaction() as database:
            return queries.usage_table(UsageTables(database), query, now).rows


class Listener:
    """Keeps the lines that come to a loopback port."""

    def __init__(self, kind=socket.SOCK_STREAM, port=None):
        self.kind, self.address = kind, Address("127.0.0.1", port or free_port())
        self.lines = []
        self.reading = threading.Event()
        self.reading.set()
        self._open = []

    def start(self):
        listener = socket.socket(type=self.kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(self.address)
        self._running = True
        if self.kind == socket.SOCK_STREAM:
            listener.listen()
        self._serve(self._accept if self.kind == socket.SOCK_STREAM else self._receive, listener)
        return self

    def stop(self):
        self._running = False
        self.reading.set()
        while self._open:
            connection, thread = self._open.pop(0)
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            thread.join()

    def having(self, text):
        return [line for line in self.lines if text in line]

    def _serve(self, work, connection):
        def run():
            with connection, contextlib.suppress(OSError):
                work(connection)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        self._open.append((connection, thread))

    def _accept(self, listener):
        while self._running:
            self._serve(self._read, listener.accept()[0])

    def _read(self, connection):
        self.reading.wait()
        with connection.makefile() as stream:
            for line in stream:
                self.lines.append(line.rstrip("\n"))

    def _receive(self, listener):
        while self._running:
            self.lines += listener.recv(65536).decode().splitlines()


def late_hour(start):
    """60 reports. Each ten sum to 100 submitted, and have a peak of 1000 that is not the last."""
    reports = [
        report(
            idle=minute % 10,
            submitted=10,
            min_idle_time=0 if minute % 10 == 2 else 1,
            max_idle_time=1000 if minute % 10 == 3 else 1,
        )
        for minute in range(60)
    ]
    for minute, each in enumerate(reports):
        each.time = start + 60 * minute
    return reports


def wide_reports(count):
    """A minute apart, each with every metric of 146 partitions."""
    partitions = dict.fromkeys((f"p{number}" for number in range(146)), full_report().total)
    return [report(age=60 * (count - number), partitions=partitions) for number in range(count)]
