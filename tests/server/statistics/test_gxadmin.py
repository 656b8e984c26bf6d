import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glideway.common.errors import ConfigError
from glideway.common.messages.statistics import ImportedRow, QueueRow, Spread
from glideway.server.statistics.gxadmin import QueryOutput, read

HEADER = (
    "destination_id,tool_id,count,avg,min,median_queue,perc_95_queue,perc_99_queue,max,"
    "avg,min,median_run,perc_95_run,perc_99_run,max"
)
INTERVALS = (
    "condor,Show beginning1,1234,00:00:42.19,00:00:00,00:00:42,00:01:00,00:02:00,01:00:00,"
    "1 day 02:00:00,00:00:01,25:00:00,2 days -01:00:00,2 days,1 mon"
)
SECONDS = "condor,Show beginning1,1234,42.19,0,42,60,120,3600,93600,1,90000,169200,172800,2592000"
ROW = ImportedRow(
    "condor",
    "Show beginning1",
    1234,
    Spread(42.19, 0, 42, 60, 120, 3600),
    Spread(93600, 1, 90000, 169200, 172800, 2592000),
)
QUEUE = ["destination_id,state,destination_count", "condor,running,1234", "condor,queued,7"]


def table(header, *rows):
    ruler = "+".join("---" for _ in header.split(","))
    lines = [f" {line.replace(',', ' | ')}" for line in (header, *rows)]
    return "\n".join([lines[0], ruler, *lines[1:], f"({len(rows)} rows)", "", ""]).encode()


def joined(*lines, separator=",", end="\n"):
    return "".join(line.replace(",", separator) + end for line in lines)


FORMS = {
    "table": table,
    "csv": lambda _, *rows: joined(*rows).encode(),
    "tsv": lambda _, *rows: joined(*rows, separator="\t").encode(),
    "windows": lambda _, *rows: joined(*rows, end="\r\n").encode("utf-8-sig"),
    "powershell": lambda *lines: table(*lines).decode().replace("\n", "\r\n").encode("utf-16"),
    "title": lambda *lines: joined("Jobs, by tool, in 2026", ",,", *lines, ",,").encode(),
    "margins": lambda *lines: joined(*(f",{line},," for line in lines)).encode(),
    "capitals": lambda header, *rows: joined(header.upper(), *rows).encode(),
    "pasted": lambda *lines: joined("```", *lines, "```").replace(" ", "\xa0").encode(),
    "twice": lambda *lines: table(*lines) * 2,
    "german": lambda *lines: (
        joined("sep=,", *lines, separator=";").replace(".", ",").replace("1234", "1.234").encode()
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_the_same(form):
    assert read(FORMS[form](HEADER, INTERVALS)) == QueryOutput(times=[ROW])
    assert read(FORMS[form](HEADER, SECONDS)) == QueryOutput(times=[ROW])
    assert read(FORMS[form](*QUEUE)) == QueryOutput(queues=[QueueRow("condor", 7, 1234)])


def test_an_empty_queue_is_told_from_an_empty_file():
    assert read(table(QUEUE[0])) == QueryOutput(queues=[])


def test_a_spreadsheets_total_is_no_destination():
    total = SECONDS.replace("condor,Show beginning1", "Total,")
    assert read(joined(SECONDS, total).encode()).times == [ROW]


def test_nulls_and_negative_times_are_noted():
    negative = INTERVALS.replace("00:00:00,", "-00:00:03,")
    reading = read(joined(negative, SECONDS.removeprefix("condor"), "elm,t,3" + "," * 12).encode())
    assert reading.times == [ROW]
    assert [note[-3:] for note in reading.notes] == [": 1", ": 2"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no rows"),
        (HEADER, "no rows"),
        ("psql: error: connection refused", "no rows"),
        ("PK\x03\x04", "workbook"),
        ("a\0,\0b\0", "UTF-16"),
        (INTERVALS.replace("00:00:42.19", "00:42.2"), "line 1: '00:42.2' .* spreadsheet"),
        (INTERVALS.replace("00:00:42.19", "0.000488"), "line 1: '0.000488' is not a time"),
        (SECONDS.replace("42.19", "nan"), "'nan' is not a time"),
        (SECONDS.replace(",", ";").replace("42.19", "42,190"), "decimals or thousands"),
        (SECONDS.replace("42.19", "42,19"), "16 columns, not 15"),
        (SECONDS[:40] + "\n" + SECONDS, "line 1: it has 7 columns"),
        (SECONDS[:-3], "do not rise"),
        (SECONDS.replace("1234", "0"), "not a count"),
        (SECONDS + "\n" + SECONDS.replace("1234", "5"), "line 2: it contradicts line 1"),
        (SECONDS + "\n" + QUEUE[1], "line 2: it has 3 columns"),
        (SECONDS + "\n(2 rows)", "footer says 2"),
        (HEADER.replace("_queue", "_run") + "\n" + SECONDS, "column 6"),
        (SECONDS.replace("condor", "c" * 129), "up to 128"),
        ("tool_id,state,count\nbwa,queued,1", "column 1 .* --by destination"),
        ("condor,paused,1", "not a state"),
        ('condor,queued,1\n"elm,queued,1', "check its quotes"),
    ],
)
def test_a_bad_file_gets_its_cause(text, cause):
    with pytest.raises(ConfigError, match=cause):
        read(text.encode())


@given(st.sampled_from(list(FORMS)), st.integers(0, 400), st.integers(0, 9), st.binary(max_size=3))
def test_damage_gives_a_message_or_sound_rows(form, at, length, junk):
    data = FORMS[form](HEADER, INTERVALS)
    with contextlib.suppress(ConfigError):
        for row in read(data[:at] + junk + data[at + length :]).times or []:
            assert row.destination
            assert 0 <= row.run_time.min <= row.run_time.median <= row.run_time.max
