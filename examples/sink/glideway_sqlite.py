"""A sink for Glideway that keeps every site's metrics in an SQLite file, to query with SQL."""

import os
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from glideway.common.errors import SinkError
from glideway.server.sinks.base import LoggedReport, Sink, report_metrics

TABLE = """CREATE TABLE IF NOT EXISTS metrics
    (site, partition, name, time, value, PRIMARY KEY (site, partition, name, time))"""


@dataclass(frozen=True)
class SqliteSettings:
    file: Path
    partitions: bool = True  # false keeps only the metrics of whole sites


class SqliteSink(Sink):
    settings_class = SqliteSettings
    options: SqliteSettings

    def send(self, reports: Sequence[LoggedReport]) -> None:
        rows = [
            (logged.site, partition or "", name, logged.report.time, value)
            for logged in reports
            for partition, name, value in report_metrics(logged.report)
            if partition is None or self.options.partitions
        ]
        try:
            with closing(sqlite3.connect(self.options.file)) as database, database:
                database.execute(TABLE)
                database.executemany("REPLACE INTO metrics VALUES (?, ?, ?, ?, ?)", rows)
        except sqlite3.Error as error:
            raise SinkError(f"cannot write {self.options.file} ({error}); check `file`") from None

    def doctor_check(self) -> str:
        folder = self.options.file.parent
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise SinkError(f"cannot write in {folder}; create that folder, or change `file`")
        return f"{folder} is writable"
