"""A broker's address, as Pulsar's and Galaxy's YAML files give it. Errors never quote a URL."""

import re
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
_DEFAULT_MANAGER = "_default_"
_PLACEHOLDER = re.compile(r"\{\{[^{}]*\}\}|\{%[^%]*%\}|\$\{\w+\}")
_USE_INSTALLED = "name the file as it is installed, with its values filled in"


@dataclass(frozen=True)
class Unresolved:
    """Stands for a value that the file does not hold in the clear."""

    why: str


@dataclass(frozen=True)
class Broker:
    """How to connect to one virtual host of a RabbitMQ broker."""

    address: Address
    virtual_host: str
    stem: str  # the prefix of the names of the exchange and the queue
    user: str | None
    password: str | None = field(repr=False)
    login_method: str | None
    tls: dict[str, Any] | None  # py-amqp's options
    manager: str = ""  # tells apart the Pulsars of one virtual host; empty for the default one

    @property
    def site(self) -> str:
        return unquote(self.stem) or _UNNAMED_SITE

    def __str__(self) -> str:
        return f"the broker at {self.address} (virtual host {self.virtual_host})"


def read_pulsar_config(file: Path, manager: str | None = None) -> Broker:
    """Returns the broker that Pulsar's app.yml names, for the given manager or its only one."""
    content = read_yaml(file)
    listed = content.get("managers")
    managers = [*map(str, listed)] if isinstance(listed, dict) and listed else [_DEFAULT_MANAGER]
    if manager and manager not in managers:
        fix = f"set `pulsar_manager` to one of {', '.join(managers)}"
        raise ConfigError(f"{file} has no manager {manager!r}; {fix}")
    chosen = manager or (managers[0] if len(managers) == 1 else None)
    try:
        return parse_broker(content | {"manager": chosen}, "message_queue_url", file.parent)
    except ValueError as error:
        raise ConfigError(f"{file}: {error}") from None


def read_yaml(file: Path) -> dict[Any, Any]:
    try:
        import yaml
    except ImportError:
        raise ConfigError(NEEDS_EXTRA) from None

    class Loader(yaml.SafeLoader):
        """Also reads tags such as `!vault`, which matter only on a value that we use."""

    Loader.add_multi_constructor(
        "!", lambda _, tag, __: Unresolved(f"has the tag !{tag:.20}; {_USE_INSTALLED}")
    )
    if (text := read_text(file)).startswith("$ANSIBLE_VAULT"):
        raise ConfigError(f"{file} is encrypted by Ansible Vault; {_USE_INSTALLED}")
    try:
        content = yaml.load(text, Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:  # its text may hold a secret
        mark = getattr(error, "problem_mark", None)
        where = f" near line {mark.line + 1}" if mark else ""
        if mark and _PLACEHOLDER.search("".join(text.split("\n")[mark.line :][:1])):
            raise ConfigError(f"{file} has a placeholder{where}; {_USE_INSTALLED}") from None
        raise ConfigError(f"{file} is not valid YAML{where}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{file} holds no `key: value` lines; is it the right file?")
    return content


def parse_broker(options: Mapping[Any, Any], key: str, folder: Path) -> Broker:
    """Returns the broker from the URL under `key` and the TLS options. Raises ValueError."""
    for name, value in options.items():
        if name in (key, "manager", "amqp_key_prefix") or str(name).startswith(TLS_PREFIX):
            _check_resolved(name, value)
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
        manager=_manager_name(options),
    )
    check_name(broker.site)
    return broker


def _manager_name(options: Mapping[Any, Any]) -> str:
    """Returns the key prefix and the manager, by which Galaxy addresses a Pulsar on its broker.

    It is empty for the default manager without a prefix.
    """
    parts = (str(options.get(name) or "") for name in ("amqp_key_prefix", "manager"))
    return "-".join(part for part in parts if part not in ("", _DEFAULT_MANAGER))


def _check_resolved(name: str, value: object) -> None:
    if isinstance(value, Unresolved):
        raise ValueError(f"`{name}` {value.why}")
    if isinstance(value, str) and _PLACEHOLDER.search(value):
        raise ValueError(f"`{name}` still has a template's placeholder; {_USE_INSTALLED}")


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
