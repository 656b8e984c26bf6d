"""What a saved bug report keeps of a scheduler's output."""

import pytest

from glideway.client.bug_report import bug_report
from glideway.client.monitoring.reader import Reader
from glideway.client.settings import ClientSettings
from glideway.common.runner import Exchange


def saved(scheduler, output):
    reader = Reader(ClientSettings(scheduler=scheduler))
    reader.runner.transcript = [Exchange(["1"], output=output)]
    return bug_report(reader, None).splitlines()[-1]


@pytest.mark.parametrize("address", ["2001:620:0:1::5", "2001:db8:0:0:0:0:0:1", "2001:620::"])
def test_ipv6_addresses_are_replaced(address):
    assert saved("kubernetes", f'"{address}" 10:00:00') == '"name1" 10:00:00'


def test_words_of_docstrings_and_variables_are_replaced():
    assert saved("pbs", "max harm Job_Owner") == "name1 name2 Job_Owner"


@pytest.mark.parametrize(
    ("scheduler", "output"),
    [
        ("kubernetes", '{"creationTimestamp":"2027-01-01T10:00:00Z","phase":"Pending"}'),
        ("lsf", '{"JOBID":"7","STAT":"PSUSP","EXEC_HOST":""}'),
    ],
)
def test_the_fields_that_an_adapter_reads_stay(scheduler, output):
    assert saved(scheduler, output) == output
