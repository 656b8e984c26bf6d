import ssl
import sys
from pathlib import Path
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kombu.utils.url import parse_url

from glideway.client.settings import ClientSettings
from glideway.common.amqp import SiteQueue
from glideway.common.config.loader import load
from glideway.common.config.pulsar import parse_broker, read_pulsar_config
from glideway.common.errors import ConfigError, LinkError
from tests.pulsar import write_app
from tests.support import free_port, glideway

URL = "pyamqp://galaxy:s3cret@mq.example.org:5671//pulsar/it02?ssl=1"


def broker(url, **options):
    return parse_broker({"url": url, **options}, "url", Path("/etc/pulsar"))


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        (URL, ("mq.example.org:5671", "/pulsar/it02", "it02", "it02", {})),
        ("amqps://u:p@mq/de01", ("mq:5671", "de01", "de01", "de01", {})),
        ("amqp://u:p@[::1]/a%20b;amqp://other/x", ("[::1]:5672", "a b", "a%20b", "a b", None)),
        ("amqp://u:p@mq:5672//", ("mq:5672", "/", "", "pulsar", None)),
        ("amqp://u:p@mq", ("mq:5672", "/", "", "pulsar", None)),
    ],
)
def test_urls(url, expected):
    found = broker(url)
    assert (str(found.address), found.virtual_host, found.stem, found.site, found.tls) == expected


@given(
    st.text(min_size=1), st.text(min_size=1), st.from_regex(r"/?\w{1,9}(/\w{1,9})?", fullmatch=True)
)
def test_a_url_reads_as_kombu_reads_it(user, password, virtual_host):
    url = f"pyamqp://{quote(user, safe='')}:{quote(password, safe='')}@mq/{quote(virtual_host)}"
    ours, theirs = broker(url), parse_url(url)
    assert (ours.user, ours.password) == (theirs["userid"], theirs["password"])
    assert ours.virtual_host == theirs["virtual_host"]


def test_tls_options_turn_tls_on():
    options = {"amqp_connect_ssl_ca_certs": "ca.pem", "amqp_connect_ssl_cert_reqs": "cert_required"}
    found = broker("amqp://mq/a", **options)
    assert found.tls == {"ca_certs": "/etc/pulsar/ca.pem", "cert_reqs": ssl.CERT_REQUIRED}
    with pytest.raises(ConfigError, match=r"/etc/pulsar/ca\.pem, which `amqp_connect_ssl_ca_"):
        SiteQueue(found, 1)


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "app.yml").write_text(f"\ufeff---\r\n\r\nmessage_queue_url: {URL}\r\n")
    assert read_pulsar_config(tmp_path / "app.yml") == broker(URL)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no `key: value`"),
        ("managers: {}", "`message_queue_url` is not set"),
        (f'a: 1\nmessage_queue_url: "{URL}', "not valid YAML near line 2"),
        ("message_queue_url: redis://u:s3cret@mq/a", "is not like"),
        ("message_queue_url: amqp://u:s3cret/x@mq/a", "%-encoded"),
        ("message_queue_url: amqp://u:12/s3cret@mq", "%-encoded"),
        ("message_queue_url: amqp://u:12;s3cret@mq/a", "%-encoded"),
        (f"message_queue_url: {URL}\namqp_connect_ssl_cert_reqs: maybe", "cert_required or"),
    ],
)
def test_errors_name_the_cause_and_not_the_password(tmp_path, text, cause):
    (tmp_path / "app.yml").write_text(text)
    with pytest.raises(ConfigError, match=cause) as refusal:
        read_pulsar_config(tmp_path / "app.yml")
    assert "s3cret" not in str(refusal.value)


def test_a_broker_that_is_down_is_named_without_the_password():
    down = broker(f"amqp://u:s3cret@127.0.0.1:{free_port()}/a")
    with pytest.raises(LinkError, match=r"\(virtual host a\): Connection refused") as refusal:
        SiteQueue(down, 5)
    assert "s3cret" not in f"{refusal.value} {down!r}"


@pytest.mark.parametrize("module", ["kombu", "yaml"])
def test_a_missing_library_names_the_extra(tmp_path, monkeypatch, module):
    app = write_app(tmp_path / "app.yml", f"amqp://127.0.0.1:{free_port()}/a")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigError, match=r"install '\.\[amqp\]"):
        SiteQueue(read_pulsar_config(app), 1)


def test_the_site_is_named_after_the_virtual_host(tmp_path):
    app = write_app(tmp_path / "app.yml", f"amqp://127.0.0.1:{free_port()}//pulsar/it02")
    assert ClientSettings(pulsar_config=app).site == "it02"
    refused = glideway("client", "--once", "--pulsar-config", app, "--site", "de01", check=False)
    assert "only of the site 'it02', not 'de01'" in refused.stderr


def test_glideins_need_a_demand_file(tmp_path):
    write_app(tmp_path / "app.yml", URL)
    config = tmp_path / "site.toml"
    text = """pulsar_config = "app.yml"
        [glideins]
        collector = "cm.example.org"
        pool_token_file = "pool.token"
        partitions.main = {max_total = 5, walltime = "2h"}
    """
    config.write_text(text)
    with pytest.raises(ConfigError, match=r"set `glideins\.demand_file`"):
        load(ClientSettings, config)
    config.write_text(f'{text}demand_file = "demand.json"')
    assert load(ClientSettings, config).glideins.demand_file == tmp_path / "demand.json"
