from pathlib import Path

import pytest

from glideway.client.glidein_settings import Kind
from glideway.client.schedulers.htcondor.description import describe, retire_test
from glideway.common.errors import RejectedError
from tests.client.schedulers.launches import launch

LOGS = Path("/logs")


@pytest.mark.parametrize("line", ["queue 5", "Queue = 5", "a = b \\", "a @=end", "if x", "-spool"])
@pytest.mark.parametrize("setting", ["directives", "submit_arguments"])
def test_only_assignments_are_taken(setting, line):
    with pytest.raises(RejectedError, match=f"{setting}.*key = value"):
        describe(launch(LOGS, **{setting: [line]}), None)


@pytest.mark.parametrize(
    "key", ["+GlidewayTag", "my.glidewaytag", "+Out", "MAX_RETRIES", "+OnExitRemove", "max_idle"]
)
def test_the_site_cannot_set_what_safety_rests_on(key):
    assert "theirs" not in describe(launch(LOGS, directives=[f"{key} = theirs"]), None)


def test_the_queue_and_the_sites_own_conditions_are_kept():
    lines = ["# why", "", "periodic_remove = Old", "transfer_input_files = /b"]
    text = describe(launch(LOGS, inputs=(Path("/a"),), directives=lines), "Site")
    for expected in 'MY.Site = "main"\n', "|| ((Old) is true)\n", "transfer_input_files = /a,/b\n":
        assert expected in text


@pytest.mark.parametrize("path", ["/a,b", "/a$$(b)", "/a\nqueue"])
def test_paths_that_cannot_stay_text_are_refused(path):
    with pytest.raises(RejectedError):
        describe(launch(LOGS, inputs=(Path(path),)), None)


def test_a_site_can_forbid_the_channel_for_retiring():
    assert "GlidewayRetire" in retire_test(Kind(directives=["+WantRemoteUpdatesX = false"]))
    assert retire_test(Kind(directives=["+WantRemoteUpdates = False"])) is None
