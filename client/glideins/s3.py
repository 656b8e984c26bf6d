"""Uploads glideins' logs to S3-compatible storage."""

import gzip
import io
import os
import re
import stat
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from glideway.client.glidein_settings import S3Settings
from glideway.common.config.loader import read_text
from glideway.common.errors import ConfigError, SinkError
from glideway.common.messages.names import escape

if TYPE_CHECKING:
    from minio import Minio

HEAD_BYTES = 1024**2
TAIL_BYTES = 15 * 1024**2
_ONE_PART = 2 * (HEAD_BYTES + TAIL_BYTES)  # a failed multipart upload would leave parts behind
_FIXES = {
    "SignatureDoesNotMatch": "check `secret_key`",
    "InvalidAccessKeyId": "check `access_key`",
    "AccessDenied": "the key needs the right s3:PutObject on the bucket",
    "NoSuchBucket": "create the bucket, or correct `bucket`",
}


class LogStore:
    """The bucket that [glideins.s3] names. Creating one checks the settings and the keys."""

    def __init__(self, settings: S3Settings, site: str, timeout: float) -> None:
        self._client = _connect(settings, timeout)
        self._bucket, self._folder, self._timeout = settings.bucket, escape(site), timeout
        self._sending: Future[None] | None = None

    def upload(self, file: Path) -> None:
        """Stores the file as <site>/<name>.gz, or raises SinkError within the timeout."""
        if self._sending and not self._sending.done():
            raise SinkError(f"{file.name} was not uploaded: an earlier upload has not finished")
        # In a thread, because a socket's timeout limits neither a DNS look-up nor a slow answer.
        sending = self._sending = Future[None]()
        threading.Thread(target=self._send, args=(file, sending), daemon=True).start()
        try:
            error = sending.exception(self._timeout)
        except TimeoutError:
            error = SinkError(f"S3 did not accept it within {self._timeout:g} s")
        if error:
            raise SinkError(f"{file.name} was not uploaded: {_cause(error)}")

    def _send(self, file: Path, outcome: Future[None]) -> None:
        try:
            data = gzip.compress(_read_log(file), compresslevel=6)
            self._client.put_object(
                bucket_name=self._bucket,
                object_name=f"{self._folder}/{file.name}.gz",
                data=io.BytesIO(data),
                length=len(data),
                content_type="application/gzip",
                part_size=_ONE_PART,
            )
        except Exception as error:  # an odd answer can raise anything in the library's parsers
            outcome.set_exception(error)
        else:
            outcome.set_result(None)


def _connect(settings: S3Settings, timeout: float) -> "Minio":
    try:
        import urllib3
        from minio import Minio
        from minio.helpers import check_bucket_name
    except ImportError:
        fix = "in Glideway's clone, run: pip install '.[s3]'"
        raise ConfigError(f"[glideins.s3] needs the extra `s3`; {fix}") from None
    access_key, secret_key = (
        _read_key(settings.secrets_file, name) for name in ("access_key", "secret_key")
    )
    try:
        check_bucket_name(settings.bucket)
        host, secure = _endpoint(settings.url)
        return Minio(
            endpoint=host,
            secure=secure,
            access_key=access_key,
            secret_key=secret_key,
            region=settings.region or "us-east-1",  # without one, the library asks the server
            # No retries also means no redirects, so no other host gets a request.
            http_client=urllib3.PoolManager(timeout=timeout, retries=False),
        )
    except ValueError as error:
        raise ConfigError(f"[glideins.s3]: {error}") from None


def _endpoint(text: str) -> tuple[str, bool]:
    """The host, and whether to use TLS. Errors never quote the URL: it may hold a password."""
    url = urlsplit(text.strip() if "://" in text else f"https://{text.strip()}")
    plain = re.fullmatch(r"([\w.-]+|\[[\da-fA-F:.]+\])(:\d{1,5})?", url.netloc)
    if url.scheme not in ("http", "https") or not plain or url.path.strip("/") or url.query:
        raise ValueError('write `url` as "https://HOST:PORT", with no password, bucket or query')
    return url.netloc, url.scheme == "https"


def _read_key(file: Path, name: str) -> str:
    line = rf"""^[ \t]*{name}[ \t]*[=:][ \t]*(["']?)([!-~]+?)\1[ \t]*$"""
    values = {value for _, value in re.findall(line, read_text(file), re.MULTILINE | re.IGNORECASE)}
    if len(values) != 1 or values & {'""', "''"}:
        raise ConfigError(f"{file} must hold one line `{name} = ...`, with the key as one word")
    return str(values.pop())


def _read_log(file: Path) -> bytes:
    """Returns the whole log or, if it is too long, its start and its end."""
    try:
        # A pool's job may have put a link to a secret, or a pipe, in the log's place.
        with os.fdopen(os.open(file, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as log:
            status = os.fstat(log.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise SinkError("it is not a plain file")
            left_out = status.st_size - HEAD_BYTES - TAIL_BYTES
            if left_out <= 0:
                return log.read(status.st_size)
            head = log.read(HEAD_BYTES)
            log.seek(left_out, os.SEEK_CUR)
            return head + f"\n[{left_out} bytes left out]\n".encode() + log.read(TAIL_BYTES)
    except OSError as error:
        raise SinkError(f"cannot read it: {error.strerror}") from None


def _cause(error: BaseException) -> str:
    """Explains an error. It never quotes the server, which may echo the request's credentials."""
    from minio.error import S3Error
    from urllib3.exceptions import HTTPError, SSLError

    if isinstance(error, SinkError):
        return str(error)
    if isinstance(error, S3Error):
        words = re.fullmatch(r"(?:[A-Z][a-z]+){1,6}", error.code or "")
        code = words[0] if words else "an error"
        return f"S3 answered {code}; {_FIXES.get(code, 'check `url`, `region` and `bucket`')}"
    if isinstance(error, SSLError):
        return "TLS with S3 failed; check `url`, or name the server's CA in SSL_CERT_FILE"
    if isinstance(error, HTTPError):
        return f"S3 was not reached ({type(error).__name__}); check `url` and the network"
    return f"S3 gave no usable answer ({type(error).__name__}); check `url` and the service"
