import base64
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from glideway.client.glidein_settings import GlideinSettings, Kind
from glideway.client.glideins.worker import pool_token
from glideway.common.errors import ConfigError

NOW = 1_800_000_000


def jwt(payload):
    parts = (b'{"alg":"HS256"}', payload, b"signature")
    return ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts)


def token(**claims):
    return jwt(json.dumps({"iss": "pool", "sub": "pilot@pool", **claims}).encode())


def glideins(**values):
    return GlideinSettings({"main": Kind()}, collector="cm", **values)


def holding(folder, text, encoding="utf-8"):
    (folder / "pool.token").write_bytes(text.encode(encoding))
    return glideins(pool_token_file=folder / "pool.token")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_reads_the_expiry_however_the_file_was_saved(tmp_path, encoding):
    site = holding(tmp_path, f"# ours\r\n\r\n {token(exp=NOW + 601)} \r\n", encoding)
    pool_token.check(site, NOW)
    assert pool_token.expiry(site) == NOW + 601


def test_a_token_may_never_expire(tmp_path):
    site = holding(tmp_path, token(scope="condor:/READ condor:/ADVERTISE_STARTD"))
    pool_token.check(site, NOW)
    assert pool_token.expiry(site) is None


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (token(exp=NOW), "expired at 2027-01-15 08:00 UTC"),
        (token(exp=-1e30), "expired"),
        (token(exp=NOW + 600), "too soon"),
        (token() + "\n" + token(exp=NOW - 1), "expired"),
        (token(scope="condor:/READ"), "ADVERTISE_STARTD"),
        (token(exp="soon"), "IDTOKEN"),
        ("gw_a_site_token", "IDTOKEN"),
        ("# nothing", "IDTOKEN"),
    ],
)
def test_names_the_problem_and_the_mend_but_not_the_token(tmp_path, text, problem):
    with pytest.raises(ConfigError, match=f"{problem}.*condor_token_create") as caught:
        pool_token.check(holding(tmp_path, text), NOW)
    assert text not in str(caught.value)


@pytest.mark.parametrize("setting", ["pool_token_file", "tarball", "start_script", "health_checks"])
def test_names_the_setting_of_a_missing_file(tmp_path, setting):
    path = tmp_path / "absent"
    site = glideins(**{setting: [path] if setting == "health_checks" else path})
    with pytest.raises(ConfigError, match=f"absent.*`{setting}`"):
        pool_token.check(site, NOW)
    assert pool_token.expiry(site) is None


def test_a_token_in_place_of_its_file_is_not_quoted(tmp_path):
    with pytest.raises(ConfigError, match="name of a file") as caught:
        pool_token.check(glideins(pool_token_file=tmp_path / token()), NOW)
    assert token() not in str(caught.value)


def test_only_our_worker_with_our_authentication_needs_a_token(tmp_path):
    with pytest.raises(ConfigError, match="pool_token_file"):
        pool_token.check(glideins(), NOW)
    (tmp_path / "start").touch()
    pool_token.check(glideins(start_script=tmp_path / "start"), NOW)
    pool_token.check(glideins(condor_config={"SEC_CLIENT_AUTHENTICATION_METHODS": "SSL"}), NOW)


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.text() | st.binary().map(jwt))
def test_anything_else_is_refused_plainly(tmp_path, text):
    with pytest.raises(ConfigError, match="IDTOKEN"):
        pool_token.check(holding(tmp_path, text), NOW)
