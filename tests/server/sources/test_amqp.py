import contextlib
import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from glideway.common.errors import ConfigError, StateError
from glideway.common.messages.calls import MAX_MESSAGE_BYTES, ReportCall
from glideway.common.messages.report import Amount, Capacity, Section
from glideway.server.settings import Destination, ServerSettings
from glideway.server.sites.state import state_of
from glideway.server.sources.pulsar.galaxy import read_job_conf
from glideway.server.sources.pulsar.messages import (
    KEPT,
    BadMessageError,
    BadMessageStore,
    read_message,
)
from tests.builders import NOW, report
from tests.pulsar import FIELDS, producer_message

JOB_CONF = """
runners:
  local: {load: "galaxy.jobs.runners.local:LocalJobRunner"}
  pulsar_embedded: {load: "galaxy.jobs.runners.pulsar:PulsarEmbeddedJobRunner"}
  pulsar_it: &italy {amqp_url: "pyamqp://u:s3cret@mq//pulsar/it02", manager: production}
  pulsar_it_test: {<<: *italy, manager: test}
  belgium:
    load: galaxy.jobs.runners.pulsar:PulsarMQJobRunner
    amqp_url: pyamqp://u:s3cret@mq//pulsar/be03
  pulsar_twin: {amqp_url: "pyamqp://u:s3cret@other//pulsar/it02"}
  pulsar_broken: {amqp_url: "s3cret"}
execution:
  environments:
    - {id: here, runner: local}
    - {id: rome, runner: pulsar_it}
    - {id: rome_test, runner: pulsar_it_test}
    - {id: ghent, runner: belgium}
    - {id: twin, runner: pulsar_twin}
"""


def read(message):
    body = message if isinstance(message, bytes) else json.dumps(message).encode()
    return read_message(body, "it02", "it02", {"gpu": "it02-gpu"})


def read_line(**changes):
    return read(producer_message("it02", **{"querytime": NOW, **changes})).report


def test_the_producers_line_gives_capacity_and_no_job_counts():
    capacity = Capacity(Amount(64, 40), Amount(256000, 200000), Amount(2, 1))
    assert (read_line().time, read_line().total) == (NOW, Section(capacity=capacity))
    assert read_line(destinationd_id=None).total == Section(capacity=capacity)


def test_only_the_same_reading_has_the_same_id():
    assert read_line().id == read_line().id != read_line(querytime=NOW + 0.5).id


def test_the_producer_is_offline_after_600_seconds():
    assert state_of(read_line(), NOW + 599.9)[0] == "online"
    assert state_of(read_line(), NOW + 600.1)[0] == "offline"


def test_sums_over_no_slots_are_empty():
    assert read_line(unclaimed_cpus="").total.capacity.cpus == Amount(64, 0)
    assert read_line(total_detected_cpus="").total.capacity.cpus == Amount(64, 40)
    nothing = read_line(**dict.fromkeys(FIELDS, ""))
    assert (nothing.total, state_of(nothing, NOW)[0]) == (None, "unreadable")


def test_a_virtual_host_with_a_space_names_its_site():
    body = json.dumps(producer_message("a%20b")).encode()
    assert read_message(body, "a b", "a%20b", {}).site == "a b"


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (b"\xff", "not a report"),
        (b'{"a":' + b"[" * 100_000, "not a report"),
        (b" " * (MAX_MESSAGE_BYTES + 1), "the limit is"),
        ({"condor_metrics": "weather degrees=3"}, "the measurement"),
        (producer_message("be03"), "names the site 'be03'"),
        (msgspec.to_builtins(ReportCall("be03", report())), "names the site 'be03'"),
        (producer_message("it02", querytime=None), "`querytime` is missing"),
        (producer_message("it02", unclaimed_cpus=None), "`unclaimed_cpus` is missing"),
        (producer_message("it02", unclaimed_cpus=-1), "not a number"),
        (producer_message("it02", total_memory="9" * 400), "not a number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_messages(message, cause):
    with pytest.raises(BadMessageError, match=cause):
        read(message)


@given(
    st.dictionaries(
        st.sampled_from([*FIELDS, "querytime", "destinationd_id"]),
        st.none() | st.text() | st.integers() | st.floats(),
        max_size=3,
    )
)
def test_a_line_is_refused_or_gives_a_report_that_reads_back(changes):
    with contextlib.suppress(BadMessageError):
        call = read(producer_message("it02", **{"querytime": NOW, **changes}))
        assert msgspec.json.decode(msgspec.json.encode(call), type=ReportCall) == call
        assert call.site == "it02"


def test_what_is_set_aside_is_bounded(tmp_path):
    aside = BadMessageStore(tmp_path, "../it02")
    assert aside.summary() is None
    for _ in range(2):
        aside.add(b"x" * 2 * MAX_MESSAGE_BYTES, "it is\nlarge")
    (file,) = aside.folder.iterdir()
    assert file.parents[1] == tmp_path / "set-aside"
    assert file.read_bytes() == b"it is\\nlarge\n" + b"x" * MAX_MESSAGE_BYTES
    for number in range(KEPT + 5):
        aside.add(b"%d" % number, "it is a number")
    assert aside.summary().startswith(f"{KEPT} set aside")
    assert not file.exists()


def test_a_message_that_cannot_be_set_aside_is_an_error(tmp_path):
    (tmp_path / "set-aside").touch()
    with pytest.raises(StateError, match="cannot write"):
        BadMessageStore(tmp_path, "it02").add(b"x", "bad")


def test_job_conf_gives_one_queue_a_site_and_galaxys_destinations(tmp_path):
    (tmp_path / "job_conf.yml").write_text(JOB_CONF)
    conf = read_job_conf(tmp_path / "job_conf.yml")
    assert {site: broker.address.host for site, broker in conf.brokers.items()} == {
        "it02": "mq",
        "be03": "mq",
    }
    assert conf.problems.keys() == {"pulsar_twin", "pulsar_broken"}
    assert "s3cret" not in repr(conf)
    own = {"rome": Destination(41.9, 12.5), "ghent": Destination(site="tier1")}
    assert conf.with_destinations(ServerSettings(destinations=own)).destinations == {
        "rome": Destination(41.9, 12.5, site="it02-production"),
        "rome_test": Destination(site="it02-test"),
        "ghent": Destination(site="tier1"),
    }


@pytest.mark.parametrize("text", ["runners:", "runners: [1]", "runners: {local: {workers: 4}}"])
def test_a_job_conf_without_pulsar_is_refused(tmp_path, text):
    (tmp_path / "job_conf.yml").write_text(text)
    with pytest.raises(ConfigError, match="no Pulsar runner"):
        read_job_conf(tmp_path / "job_conf.yml")


def conf_of(tmp_path, text):
    (tmp_path / "conf").write_text(text)
    return read_job_conf(tmp_path / "conf")


@pytest.mark.parametrize(
    ("first", "second", "sites"),
    [
        ("manager: x", "manager: x", ["it02", "it02"]),
        ("manager: _default_", "workers: 4", ["it02", "it02"]),
        ("manager: _default_", "manager: gpu", ["it02", "it02-gpu"]),
        ("amqp_key_prefix: a", "amqp_key_prefix: b, manager: x", ["it02-a", "it02-b-x"]),
    ],
)
def test_runners_on_one_virtual_host_are_one_site_only_if_they_lead_to_one_manager(
    tmp_path, first, second, sites
):
    url = "amqp_url: 'pyamqp://mq//pulsar/it02'"
    runners = f"runners: {{pulsar_a: {{{url}, {first}}}, pulsar_b: {{{url}, {second}}}}}\n"
    places = "execution: {environments: {a: {runner: pulsar_a}, b: {runner: pulsar_b}}}"
    conf = conf_of(tmp_path, runners + places)
    assert (list(conf.brokers), list(conf.sites.values())) == (["it02"], sites)


@pytest.mark.parametrize(("manager", "site"), [("gpu", "it02-gpu"), ("", "it02"), ("x", "it02")])
def test_a_report_counts_for_its_managers_site(manager, site):
    message = msgspec.to_builtins(ReportCall("it02", report())) | {"manager": manager}
    assert read(message).site == site


XML = """\ufeff<?xml version="1.0" encoding="UTF-8"?>
<job_conf>
  <plugins>
    <plugin id="local" type="runner" load="galaxy.jobs.runners.local:LocalJobRunner"/>
    <plugin id="far" type="runner" load="galaxy.jobs.runners.pulsar:PulsarMQJobRunner">
      <param id="amqp_url">
        pyamqp://u:s3cret@mq//pulsar/it02?ssl=1&amp;heartbeat=9
      </param>
    </plugin>
  </plugins>
  <destinations default="rome"><destination id="rome" runner="far"/></destinations>
</job_conf>
"""
GALAXY_YML = """
galaxy:
  id_secret: !vault |
    $ANSIBLE_VAULT;1.1;AES256
  brand: "{{ brand }}"
  job_config:
    runners: {pulsar: {amqp_url: "pyamqp://u:s3cret@mq//pulsar/it02?ssl=1"}}
    execution: {environments: {rome: {runner: pulsar}}}
"""


@pytest.mark.parametrize("text", [XML, GALAXY_YML])
def test_each_form_of_galaxys_settings_is_read(tmp_path, text):
    conf = conf_of(tmp_path, text)
    assert (conf.sites, conf.problems) == ({"rome": "it02"}, {})
    assert (conf.brokers["it02"].password, conf.brokers["it02"].address.port) == ("s3cret", 5671)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (XML.replace("s3cret", "{{ password }}"), "placeholder"),
        (XML.replace('"amqp_url"', '"amqp_url" from_environ="URL"'), "from_environ"),
        (GALAXY_YML.replace("s3cret", "${PASSWORD}"), "placeholder"),
        (GALAXY_YML.replace("amqp_url: ", "amqp_url: !vault "), "has the tag !vault"),
    ],
)
def test_a_runner_whose_url_is_not_filled_in_is_left_out(tmp_path, text, cause):
    conf = conf_of(tmp_path, text)
    [problem] = conf.problems.values()
    assert cause in problem and "s3cret" not in problem and not conf.brokers


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("galaxy: {job_config_file: job_conf.yml}", "`job_config_file` names"),
        ("$ANSIBLE_VAULT;1.1;AES256\n6337", "encrypted by Ansible Vault"),
        ("runners:\n  pulsar:\n    amqp_url: {{ url }}", "placeholder near line 3"),
        ("runners:\n{% for site in sites %}\n", "placeholder near line 2"),
        (XML.replace("&amp;", "&"), "not valid XML near line 7"),
        (XML.replace("<plugins>", '<plugins><expand macro="all"/>'), "macros"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>', "entities"),
    ],
)
def test_settings_that_cannot_be_read_are_refused_with_the_cause(tmp_path, text, cause):
    with pytest.raises(ConfigError, match=cause):
        conf_of(tmp_path, text)
