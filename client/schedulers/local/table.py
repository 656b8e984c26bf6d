"""The local queue's SQLite database, which any number of processes may use at once."""

import json
import secrets
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec

from glideway.client.schedulers.local.model import EndReason, JobSpec, LocalJob, Phase
from glideway.common.messages.report import Resources
from glideway.common.storage.sqlite import explained, open_database

FILE_NAME = "queue.db"
MAX_ENDED_JOBS = 10_000
MAX_ENDED_OUTPUT_BYTES = 1024**3

_MIGRATIONS = [
    """
    CREATE TABLE node (cpus INTEGER, memory_mb INTEGER, gpus INTEGER);
    INSERT INTO node VALUES (0, 0, 0);
    CREATE TABLE specs (id INTEGER PRIMARY KEY AUTOINCREMENT, json TEXT NOT NULL);
    CREATE TABLE jobs (
        id INTEGER PRIMARY KEY AUTOINCREMENT, spec INTEGER NOT NULL, token TEXT NOT NULL,
        name TEXT NOT NULL, state TEXT NOT NULL,
        cpus INTEGER NOT NULL, memory_mb INTEGER NOT NULL, gpus INTEGER NOT NULL, walltime REAL,
        submitted_at REAL NOT NULL, eligible_at REAL, started_at REAL, stopping_at REAL,
        ended_at REAL, outcome TEXT, exit_code INTEGER, output_bytes INTEGER NOT NULL DEFAULT 0
    );
    CREATE INDEX jobs_by_state ON jobs (state, eligible_at)
    """
]


class JobTable:
    """Reads and writes the queue's jobs, and the size of its one node."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.row_factory = sqlite3.Row

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._database:
            self._database.execute("BEGIN IMMEDIATE")
            yield

    def node(self) -> Resources:
        return Resources(*self._database.execute("SELECT * FROM node").fetchone())

    def set_node(self, node: Resources) -> None:
        size = msgspec.structs.astuple(node)
        self._database.execute("UPDATE node SET cpus = ?, memory_mb = ?, gpus = ?", size)

    def add(self, spec: JobSpec, count: int, hold: bool) -> list[int]:
        # Unlike msgspec's encoder, this one keeps arguments that are not UTF-8.
        text = json.dumps(msgspec.to_builtins(spec))
        now = time.time()
        row = {
            "spec": self._insert("specs", {"json": text}),
            "name": spec.name,
            "state": Phase.HELD if hold else Phase.IDLE,
            "walltime": spec.walltime,
            "submitted_at": now,
            "eligible_at": None if hold else now,
            **msgspec.structs.asdict(spec.resources),
        }
        return [self._insert("jobs", {**row, "token": secrets.token_hex(8)}) for _ in range(count)]

    def update(self, job: LocalJob, **values: object) -> None:
        columns = ", ".join(f"{name} = ?" for name in values)
        query = f"UPDATE jobs SET {columns} WHERE id = ?"
        self._database.execute(query, (*values.values(), job.id))

    def ask_to_stop(self, job: LocalJob, outcome: EndReason) -> None:
        """Marks the job for the dispatcher to end. If it is marked already, that reason stays."""
        query = "UPDATE jobs SET outcome = ?, stopping_at = ? WHERE id = ? AND outcome IS NULL"
        self._database.execute(query, (outcome, time.time(), job.id))

    def spec(self, job: LocalJob) -> JobSpec:
        query = "SELECT json FROM specs JOIN jobs ON specs.id = spec WHERE jobs.id = ?"
        fields = json.loads(self._database.execute(query, (job.id,)).fetchone()[0])
        return JobSpec(**{**fields, "resources": job.resources})

    def job(self, job_id: int) -> LocalJob | None:
        return next(self._select("id = ?", job_id), None)

    def jobs(self, ended_since: float | None) -> list[LocalJob]:
        return list(self._select("state != 'ended' OR ended_at >= ? ORDER BY id", ended_since))

    def running(self) -> list[LocalJob]:
        return list(self._select("state = 'running'"))

    def first_in_line(self) -> LocalJob | None:
        """Returns the idle job that has waited longest.

        It skips jobs that are too big since the node was made smaller: they would block the rest.
        """
        condition = """state = 'idle' AND cpus <= ? AND memory_mb <= ? AND gpus <= ?
            ORDER BY eligible_at, id LIMIT 1"""
        return next(self._select(condition, *msgspec.structs.astuple(self.node())), None)

    def has_work(self) -> bool:
        return bool(self.first_in_line() or self.running())

    def count_queued(self) -> int:
        query = "SELECT count(*) FROM jobs WHERE state IN ('held', 'idle', 'running')"
        return int(self._database.execute(query).fetchone()[0])

    def forget_old_jobs(self) -> list[int]:
        """Deletes the oldest ended jobs beyond the limits, and returns their ids.

        It also deletes the commands and environments that no job needs any more.
        """
        query = """SELECT id FROM (
            SELECT id, row_number() OVER newest AS place, sum(output_bytes) OVER newest AS bytes
            FROM jobs WHERE state = 'ended' WINDOW newest AS (ORDER BY ended_at DESC, id DESC)
        ) WHERE place > ? OR bytes > ?"""
        old = self._database.execute(query, (MAX_ENDED_JOBS, MAX_ENDED_OUTPUT_BYTES)).fetchall()
        self._database.executemany("DELETE FROM jobs WHERE id = ?", old)
        self._database.execute(
            "DELETE FROM specs WHERE id NOT IN (SELECT spec FROM jobs WHERE state != 'ended')"
        )
        return [row["id"] for row in old]

    def _insert(self, table: str, row: dict[str, object]) -> int:
        query = f"INSERT INTO {table} ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})"
        row_id = self._database.execute(query, tuple(row.values())).lastrowid
        assert row_id is not None
        return row_id

    def _select(self, condition: str, *values: object) -> Iterator[LocalJob]:
        rows = self._database.execute(f"SELECT * FROM jobs WHERE {condition}", values)
        return (msgspec.convert(dict(row), LocalJob) for row in rows)


@contextmanager
def open_table(folder: Path) -> Iterator[JobTable]:
    """Opens the database in the queue's folder, and creates both if they are missing."""
    file = folder / FILE_NAME
    with closing(open_database(file, _MIGRATIONS)) as database, explained(file):
        yield JobTable(database)
