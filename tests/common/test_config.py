from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glideway.client.settings import ClientSettings
from glideway.common.config.loader import load, read_secret
from glideway.common.config.units import format_duration, parse_address, parse_duration, parse_size
from glideway.common.errors import ConfigError
from glideway.server.settings import ServerSettings

CLEAN = 'site = "Zürich"\nscheduler = "slurm"\ninterval = "2m"\n[local]\nmemory = "2 GB"\n'


def settings_from(tmp_path, content, kind=ClientSettings, **flags):
    file = tmp_path / "site.toml"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load(kind, file, flags)


def test_values_get_their_units_and_flags_win(tmp_path):
    settings = settings_from(tmp_path, CLEAN, scheduler="LOCAL", site=None)
    assert (settings.site, settings.scheduler) == ("Zürich", "local")
    assert (settings.interval, settings.tables["local"].memory) == (120, 2048)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n\n" + CLEAN.replace("\n", "  \n\n"),
        CLEAN.replace("site", "Site").replace("slurm", "SLURM").replace("local", "LOCAL"),
    ],
)
def test_files_as_people_save_them_read_the_same(tmp_path, saved):
    assert settings_from(tmp_path, saved) == settings_from(tmp_path, CLEAN)


def test_paths_are_relative_to_the_file_and_flags_to_the_caller(tmp_path):
    settings = settings_from(tmp_path, 'token-file = "t"', state_dir="s")
    assert (settings.token_file, settings.state_dir) == (tmp_path / "t", Path.cwd() / "s")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("intervall = 5", "`intervall`: no such setting; did you mean `interval`?"),
        ("[local]\ncpu = 5", "`local.cpu`: no such setting; did you mean `cpus`?"),
        ('scheduler = "slrum"', "did you mean `slurm`?"),
        ('transport = "websockets"', "did you mean `websocket`?"),
        ('interval = "soon"', "`interval`: 'soon' is not a duration"),
        ("interval = 0", "out of range"),
        ("interval = nan", "not a duration"),
        ("own_jobs_only = 7", "must be true or false"),
        ("local = 3", "must be a table"),
        ("[local]\ncpus = 1.5", "whole number"),
        ('site = "a"\nSITE = "b"', "set twice"),
        ("site = cedar", "line 1"),
        (b'site = "Z\xfcrich"', "line 1 is not UTF-8"),
        (b"\xef\xbb\xbf#\n#\xfc", "line 2 is not UTF-8"),
        ("a = " + "[" * 5000, "nested too deeply"),
        ("#" * 2_000_000, "larger than 1 MB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_gets_its_file_its_cause_and_a_fix(tmp_path, content, expected):
    with pytest.raises(ConfigError, match=r"site\.toml") as caught:
        settings_from(tmp_path, content)
    assert expected in str(caught.value)


@pytest.mark.parametrize("url", ["wss://me:hunter2@host/", "wss://host/?token=hunter2", "hunter2"])
def test_a_secret_in_the_url_is_refused_and_not_repeated(url):
    with pytest.raises(ConfigError, match="--server") as caught:
        load(ClientSettings, None, {"server": url})
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("value", "named"), [('["hunter2"]', "a list"), ('{token = "hunter2"}', "a table")]
)
@pytest.mark.parametrize("key", ["token_file", "glideins.partitions.main.gateway_token_file"])
def test_a_secret_in_a_list_or_a_table_is_not_repeated(tmp_path, key, value, named):
    with pytest.raises(ConfigError) as caught:
        settings_from(tmp_path, f"{key} = {value}")
    assert str(caught.value).endswith(f"`{key}`: must be text in quotes, not {named}")


def test_an_http_url_names_the_same_server():
    assert load(ClientSettings, None, {"server": "https://h:9"}).server == "wss://h:9/jsonrpc"


@pytest.mark.parametrize(("text", "number"), [("1.25", 1.25), (" 02 ", 2), ("1.5e0", 1.5)])
def test_a_number_may_stand_in_quotes(tmp_path, text, number):
    (file := tmp_path / "server.toml").write_text(f'max_calls_per_second = "{text}"')
    assert load(ServerSettings, file).max_calls_per_second == number


def test_no_auth_is_for_loopback_only():
    with pytest.raises(ConfigError, match="only on loopback"):
        load(ServerSettings, None, {"no_auth": True, "listen": "0.0.0.0:1"})


def test_token_files(tmp_path):
    file = tmp_path / "token"
    file.write_bytes(b"\xef\xbb\xbf# cedar\r\n gw_abc \r\n\r\n")
    assert read_secret(file) == "gw_abc"
    file.write_text("gw_abc\ngw_def\n")
    with pytest.raises(ConfigError, match="one token and nothing else"):
        read_secret(file)


def test_units():
    assert [parse_duration(text) for text in (90, "90", "1h 30m", "2 Days")] == [
        90,
        90,
        5400,
        172800,
    ]
    assert [parse_size(text) for text in (10, "32 GB", "1.5g", "2048KiB")] == [10, 32768, 1536, 2]
    assert str(parse_address("[::1]:80")) == "[::1]:80"


@given(st.integers(0, 3599))
def test_a_printed_duration_reads_back(seconds):
    assert parse_duration(format_duration(seconds)) == seconds


_VALUES = st.recursive(
    st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=3,
)


@given(st.sampled_from([ClientSettings, ServerSettings]), st.data())
def test_any_value_is_taken_or_refused_clearly(kind, data):
    key = data.draw(st.sampled_from(sorted(kind.__dataclass_fields__)))
    try:
        assert isinstance(load(kind, None, {key: data.draw(_VALUES)}), kind)
    except ConfigError as error:
        assert key.replace("_", "-") in str(error).replace("_", "-")
