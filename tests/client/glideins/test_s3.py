"""Uploads to moto's S3 server, which checks each signature, and to stand-ins for faults."""

import gzip
import json
import logging
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import botocore.session
import pytest

from glideway.client.glidein_settings import S3Settings
from glideway.client.glideins.s3 import HEAD_BYTES, TAIL_BYTES, LogStore
from glideway.common.errors import ConfigError, SinkError
from tests.support import eventually, free_port, is_listening

PLAIN = "access_key = {access}\nsecret_key = {secret}\n"
ALLOW = {"Effect": "Allow", "Action": "s3:*", "Resource": "*"}


@pytest.fixture(scope="module")
def s3():
    port = free_port()
    url = f"http://127.0.0.1:{port}"

    def client(service, access="none", secret="none"):
        return botocore.session.Session().create_client(
            service, "us-east-1", endpoint_url=url,
            aws_access_key_id=access, aws_secret_access_key=secret,
        )  # fmt: skip

    # The three calls that make the user are the only ones that need no signature.
    env = {"INITIAL_NO_AUTH_ACTION_COUNT": "3", "AWS_EC2_METADATA_DISABLED": "true"}
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    server = subprocess.Popen(command, env=os.environ | env)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("no_proxy", "127.0.0.1")
            patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
            eventually(lambda: is_listening(port), timeout=120)
            iam = client("iam")
            iam.create_user(UserName="site")
            policy = json.dumps({"Version": "2012-10-17", "Statement": [ALLOW]})
            iam.put_user_policy(UserName="site", PolicyName="logs", PolicyDocument=policy)
            key = iam.create_access_key(UserName="site")["AccessKey"]
            access, secret = key["AccessKeyId"], key["SecretAccessKey"]
            reader = client("s3", access, secret)
            reader.create_bucket(Bucket="logs")

        def read(name):
            return gzip.decompress(reader.get_object(Bucket="logs", Key=name)["Body"].read())

        yield SimpleNamespace(url=url, keys={"access": access, "secret": secret}, read=read)
    finally:
        server.kill()
        server.wait()


@pytest.fixture
def store(tmp_path):
    def make(url, text=PLAIN, bucket="logs", site="cedar", timeout=60, **keys):
        keys = {"access": "ACCESS123", "secret": "SECRET456"} | keys
        (tmp_path / "secrets").write_text(text.format(**keys))
        return LogStore(S3Settings(url, bucket, tmp_path / "secrets"), site, timeout)

    return make


@pytest.fixture
def log(tmp_path):
    file = tmp_path / "glidein.7.log"
    file.write_bytes(os.urandom(100) + b"the worker left\n" * 1000)
    return file


@pytest.fixture
def stand_in():
    """stand_in(answer) serves PUT on loopback, and gives its URL and the paths asked for."""
    servers = []

    def start(answer):
        paths = []

        class Handler(BaseHTTPRequestHandler):
            def do_PUT(self):
                paths.append(self.path)
                self.rfile.read(int(self.headers["Content-Length"]))
                answer(self)

        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}", paths

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "[StartdLogging]\n# secret_key = old\naccess_key = {access}\nsecret_key: '{secret}'\n",
        '\ufeffACCESS_KEY="{access}" \r\n\r\nSecret_Key={secret}',
    ],
)
def test_a_log_arrives_whole_under_the_site(s3, store, log, text):
    store(s3.url, text, **s3.keys).upload(log)
    assert s3.read("cedar/glidein.7.log.gz") == log.read_bytes()


def test_a_huge_log_keeps_its_start_and_end(s3, store, log):
    with log.open("wb") as stream:
        stream.write(b"start")
        stream.seek(10 * 1024**3)
        stream.write(b"end")
    store(s3.url, **s3.keys).upload(log)
    stored = s3.read("cedar/glidein.7.log.gz")
    assert (stored[:5], stored[-3:]) == (b"start", b"end")
    assert b"bytes left out" in stored
    assert len(stored) < HEAD_BYTES + TAIL_BYTES + 100


@pytest.mark.parametrize(
    ("wrong", "fix"),
    [("secret", "check `secret_key`"), ("access", "check `access_key`"), ("bucket", "create the")],
)
def test_a_refusal_names_the_fix_and_no_secret(s3, store, log, caplog, wrong, fix):
    caplog.set_level(logging.DEBUG)
    given = s3.keys | {wrong: "mistaken"}
    with pytest.raises(SinkError, match=fix) as refusal:
        store(s3.url, **given).upload(log)
    for key in ("access", "secret"):
        assert given[key] not in str(refusal.value) + caplog.text


@pytest.mark.parametrize("make", [os.mkfifo, lambda p: p.symlink_to("secrets"), lambda p: None])
def test_only_a_plain_file_is_sent(store, stand_in, tmp_path, make):
    url, paths = stand_in(lambda request: request.send_error(500))
    make(tmp_path / "odd.log")
    with pytest.raises(SinkError, match=r"not a plain file|cannot read it"):
        store(url).upload(tmp_path / "odd.log")
    assert paths == []


def test_a_redirect_is_not_followed(store, stand_in, log):
    elsewhere, strayed = stand_in(lambda request: request.send_error(500))

    def redirect(request):
        request.send_response(307)
        request.send_header("Location", elsewhere + request.path)
        request.end_headers()

    url, paths = stand_in(redirect)
    with pytest.raises(SinkError):
        store(url).upload(log)
    assert (paths, strayed) == (["/logs/cedar/glidein.7.log.gz"], [])


def test_an_answer_that_repeats_the_credentials_is_not_quoted(store, stand_in, log):
    url, _ = stand_in(lambda request: request.send_error(403, request.headers["Authorization"]))
    with pytest.raises(SinkError, match="no usable answer") as refusal:
        store(url).upload(log)
    assert "ACCESS123" not in str(refusal.value)


def test_an_answer_that_never_ends_is_given_up(store, stand_in, log):
    over = threading.Event()

    def trickle(request):
        request.wfile.write(b"HTTP/1.1 200 OK\r\nSlow: ")
        while not over.wait(0.05):
            request.wfile.write(b"x")

    logs = store(stand_in(trickle)[0], timeout=2)
    try:
        with pytest.raises(SinkError, match="within 2 s"):
            logs.upload(log)
        with pytest.raises(SinkError, match="earlier upload"):
            logs.upload(log)
    finally:
        over.set()


def test_a_closed_port_is_a_sink_error(store, log):
    with pytest.raises(SinkError, match="not reached"):
        store(f"http://127.0.0.1:{free_port()}").upload(log)


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({"text": "access_key = {access}\n{secret}"}, "`secret_key = "),
        ({"text": PLAIN + "secret_key = other"}, "`secret_key = "),
        ({"access": ""}, "`access_key = "),
        ({"url": "http://me:SECRET456@127.0.0.1"}, "no password"),
        ({"url": "http://me:SECRET456/x@127.0.0.1"}, "no password"),
        ({"url": "127.0.0.1/logs"}, "bucket or query"),
        ({"bucket": "a/b"}, "bucket name"),
    ],
)
def test_bad_settings_are_refused_without_the_secret(store, given, problem):
    with pytest.raises(ConfigError, match=problem) as refusal:
        store(**{"url": "http://127.0.0.1"} | given)
    assert "SECRET456" not in str(refusal.value)


def test_the_missing_extra_is_named(store, monkeypatch):
    monkeypatch.setitem(sys.modules, "minio", None)
    with pytest.raises(ConfigError, match=r"install '\.\[s3\]"):
        store("http://127.0.0.1")
