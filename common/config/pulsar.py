"""A broker's address, as Pulsar's and Galaxy's YAML files give it. Errors never quote a URL."""

import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from glideway.common.config.loader import read_text
from glideway.common.config.units import Address
from glideway.common.errors import ConfigError
from glideway.common.messages.names import check_name

NEEDS_EXTRA = "RabbitMQ needs kombu and PyYAML; in Glideway's clone, run: pip install '.[amqp]'"
TLS_PREFIX = "amqp_connect_ssl_"
TLS_FILES = ("ca_certs", "certfile", "keyfile")
_UNNAMED_SITE = "pulsar"  # the name of the site on the virtual host `/`


@dataclass(frozen=True)
class Broker:
    """How to connect to one virtual host of a RabbitMQ broker. Each site has its own."""

    address: Address
    virtual_host: str
    stem: str  # the prefix of the names of the exchange and the queue
    user: str | None
    password: str | None = field(repr=False)
    login_method: str | None
    tls: dict[str, Any] | None  # py-amqp's options

    @property
    def site(self) -> str:
        return unquote(self.stem) or _UNNAMED_SITE

    def __str__(self) -> str:
        return f"the broker at {self.address} (virtual host {self.virtual_host})"


def read_pulsar_config(file: Path) -> Broker:
    """Returns the broker that Pulsar's app.yml names."""
    try:
        return parse_broker(read_yaml(file), "message_queue_url", file.parent)
    except ValueError as error:
        raise ConfigError(f"{file}: {error}") from None


def read_yaml(file: Path) -> dict[Any, Any]:
    try:
        import yaml
    except ImportError:
        raise ConfigError(NEEDS_EXTRA) from None
    try:
        content = yaml.safe_load(read_text(file))
    except (yaml.YAMLError, ValueError, RecursionError) as error:  # its text may hold a secret
        mark = getattr(error, "problem_mark", None)
        where = f" near line {mark.line + 1}" if mark else ""
        raise ConfigError(f"{file} is not valid YAML{where}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{file} holds no `key: value` lines; is it the right file?")
    return content


def parse_broker(options: Mapping[Any, Any], key: str, folder: Path) -> Broker:
    """Returns the broker from the URL under `key` and the TLS options. Raises ValueError."""
    if not isinstance(text := options.get(key), str):
        raise ValueError(f"`{key}` is not set, so no broker is known")
    if not (url := _split(text.strip())):
        form = "pyamqp://USER:PASSWORD@HOST:PORT/VHOST"
        raise ValueError(
            f"`{key}` is not like {form}; any / ? # ; in the password must be %-encoded"
        )
    query, tls = dict(parse_qsl(url.query)), _tls_options(options, folder)
    encrypted = bool(tls) or url.scheme == "amqps" or "ssl" in query
    broker = Broker(
        address=Address(url.hostname or "", url.port or (5671 if encrypted else 5672)),
        virtual_host=unquote(url.path[1:]) or "/",
        stem=url.path.rpartition("/")[2],
        user=url.username and unquote(url.username),
        password=url.password and unquote(url.password),
        login_method=query.get("login_method"),
        tls=tls if encrypted else None,
    )
    check_name(broker.site)
    return broker


def _split(text: str) -> SplitResult | None:
    """Returns the first of the URLs in `text`, or None if it is not a valid broker URL."""
    first, *fallbacks = text.split(";")  # as kombu reads it
    try:
        url = urlsplit(first)
        complete = url.scheme in ("amqp", "amqps", "pyamqp") and url.hostname and url.port != 0
    except ValueError:
        return None
    schemes = [each.partition("://")[0] for each in fallbacks]
    unescaped_password = "@" in "".join([url.path, url.query, url.fragment, *schemes])
    return url if complete and not unescaped_password else None


def _tls_options(options: Mapping[Any, Any], folder: Path) -> dict[str, Any]:
    tls = {
        name.removeprefix(TLS_PREFIX): value
        for name, value in options.items()
        if str(name).startswith(TLS_PREFIX) and value is not None
    }
    for name in tls.keys() & TLS_FILES:
        tls[name] = str(folder / str(tls[name]))
    if "cert_reqs" in tls:
        mode = "CERT_" + str(tls["cert_reqs"]).upper().removeprefix("CERT_")
        if mode not in ssl.VerifyMode.__members__:
            raise ValueError(f"`{TLS_PREFIX}cert_reqs` must be cert_required or cert_none")
        tls["cert_reqs"] = ssl.VerifyMode[mode]
    return tls
