"""The schema of the server's database.

The Nth migration makes format N. One that has been released never changes.

They are written for SQLite. For PostgreSQL, `dialects/postgres_schema.py` renames the types, and
leaves out each statement that holds SQLITE_ONLY. That suits statements that convert the rows of
format 1, which PostgreSQL never has. No row gets its key from the database.
"""

from glideway.common.storage.usage import USAGE_TABLES

SQLITE_ONLY = "/* SQLite only */"
# The reports of format 1 stay as they are, and the running server rolls them up bit by bit.
# The LIMIT keeps SQLite from sorting the reports with their bodies, in a file as large as they are.
_HISTORY_TABLES = """
    CREATE INDEX reports_by_received ON reports (received);
    CREATE TABLE history_sites (
        site TEXT PRIMARY KEY, report_bytes INTEGER NOT NULL,
        rollup_bytes INTEGER NOT NULL DEFAULT 0, rolled INTEGER NOT NULL DEFAULT 0,
        waiting_since REAL, waiting_from REAL);
    INSERT INTO history_sites /* SQLite only */
        SELECT site, sum(size), 0, 0, min(received), min(time) FROM (
            SELECT site, received, time,
                80 + 3 * length(CAST(site || id AS BLOB)) + length(body) AS size
            FROM reports LIMIT -1)
        GROUP BY site;
    CREATE TABLE rollups (
        site TEXT NOT NULL, step INTEGER NOT NULL, start INTEGER NOT NULL, partition TEXT NOT NULL,
        body BLOB NOT NULL, PRIMARY KEY (site, step, start, partition));
    CREATE INDEX rollups_by_start ON rollups (step, start);
    CREATE TABLE rollup_notes (site TEXT PRIMARY KEY, body BLOB NOT NULL);
    CREATE TABLE history_cuts (
        site TEXT NOT NULL, part TEXT NOT NULL, time REAL NOT NULL, age REAL NOT NULL,
        PRIMARY KEY (site, part));
    CREATE TABLE pruning_clock (id INTEGER PRIMARY KEY, time REAL NOT NULL, doubted REAL);
    INSERT INTO pruning_clock /* SQLite only */
        SELECT 1, received, NULL FROM reports ORDER BY received DESC LIMIT 1;
    """
MIGRATIONS = [
    """
    CREATE TABLE tokens (
        name TEXT PRIMARY KEY, role TEXT NOT NULL, digest TEXT NOT NULL UNIQUE,
        created REAL NOT NULL);
    CREATE TABLE token_version AS SELECT 0 AS changes;
    CREATE TABLE sites (name TEXT PRIMARY KEY, record BLOB NOT NULL);
    CREATE TABLE reports (
        position INTEGER PRIMARY KEY AUTOINCREMENT, site TEXT NOT NULL, id TEXT NOT NULL,
        time REAL NOT NULL, received REAL NOT NULL, body BLOB NOT NULL, UNIQUE (site, id));
    CREATE INDEX reports_by_time ON reports (site, time);
    CREATE TABLE downtimes (site TEXT PRIMARY KEY, plans BLOB NOT NULL);
    CREATE TABLE predictors (
        site TEXT NOT NULL, partition TEXT NOT NULL, state BLOB NOT NULL,
        PRIMARY KEY (site, partition));
    CREATE TABLE watched_jobs (
        site TEXT NOT NULL, cluster TEXT NOT NULL, id TEXT NOT NULL, last REAL NOT NULL,
        state BLOB NOT NULL, samples BLOB NOT NULL, PRIMARY KEY (site, cluster, id));
    CREATE INDEX watched_jobs_by_time ON watched_jobs (last);
    CREATE TABLE charted_jobs (site TEXT PRIMARY KEY, day INTEGER NOT NULL, count INTEGER NOT NULL);
    CREATE TABLE cursors (sink TEXT PRIMARY KEY, position INTEGER NOT NULL);
    CREATE TABLE statistics (
        destination TEXT NOT NULL, tool TEXT NOT NULL, source TEXT NOT NULL,
        summary BLOB NOT NULL, detail BLOB NOT NULL, PRIMARY KEY (destination, tool, source));
    CREATE TABLE job_days (
        destination TEXT NOT NULL, tool TEXT NOT NULL, day INTEGER NOT NULL, tally BLOB NOT NULL,
        PRIMARY KEY (destination, tool, day));
    CREATE INDEX job_days_by_day ON job_days (day);
    CREATE TABLE job_ids (position INTEGER PRIMARY KEY, digest INTEGER NOT NULL UNIQUE);
    CREATE TABLE imports (query TEXT PRIMARY KEY, time REAL NOT NULL, body BLOB);
    CREATE TABLE statistics_notes (
        destination TEXT NOT NULL, note TEXT NOT NULL, day INTEGER NOT NULL,
        PRIMARY KEY (destination, note))
    """,
    # Format 1 kept the disk probe and the periods of machine reports among the sinks' cursors.
    """
    CREATE TABLE disk_probe AS SELECT CAST(0 AS INTEGER) AS writes;
    CREATE TABLE machine_report_periods (
        sink TEXT NOT NULL, site TEXT NOT NULL, start INTEGER NOT NULL, PRIMARY KEY (sink, site));
    INSERT INTO machine_report_periods /* SQLite only */
        SELECT substr(sink, 1, instr(sink, '/') - 1), substr(sink, instr(sink, '/') + 1), position
        FROM cursors WHERE instr(sink, '/') > 1;
    DELETE FROM cursors WHERE instr(sink, '/') /* SQLite only */;
    CREATE TABLE account_predictors (
        site TEXT NOT NULL, partition TEXT NOT NULL, state BLOB NOT NULL,
        PRIMARY KEY (site, partition));
    CREATE TABLE allocation_state (name TEXT PRIMARY KEY, body BLOB NOT NULL);
    CREATE TABLE replaced_tokens (
        name TEXT NOT NULL, role TEXT NOT NULL, digest TEXT PRIMARY KEY, created REAL NOT NULL,
        ends REAL NOT NULL);
    CREATE TABLE seen_workers (site TEXT PRIMARY KEY, kinds BLOB NOT NULL);
    CREATE TABLE demand_history (
        step INTEGER NOT NULL, start INTEGER NOT NULL, idle_jobs INTEGER, unservable_jobs INTEGER,
        running_glideins INTEGER, waiting_glideins INTEGER, PRIMARY KEY (step, start));
    CREATE TABLE lasting_size AS SELECT CAST(0 AS INTEGER) AS bytes;
    CREATE TABLE log_end AS SELECT CAST(0 AS INTEGER) AS position;
    UPDATE log_end /* SQLite only */
        SET position = coalesce((SELECT seq FROM sqlite_sequence WHERE name = 'reports'), 0);
    """
    + _HISTORY_TABLES
    + USAGE_TABLES,
]
