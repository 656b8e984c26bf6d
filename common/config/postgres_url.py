"""The setting `database`: a URL of PostgreSQL that never shows its password."""

import re
from urllib.parse import unquote

_SHAPE = re.compile(
    r"postgres(?:ql)?://(?:(?P<user>[^:@/?]*)(?::(?P<password>[^@/]*))?@)?"
    r"(?P<place>(?:(?:\[[^]@/]+]|[^]:,@/?[]*)(?::\d{1,5})?(?:,|(?=[/?]|$)))+(?:/[^?@]*)?)"
    r"(?:\?(?P<query>[^@]*))?"
)
_SECRET_PARAMETER = re.compile("password|secret|scram_")
_SHOWN_PARAMETERS = ("host", "port", "dbname", "user")


class PostgresUrl:
    """A URL in libpq's form. As text, it has only the user, the hosts and the database."""

    def __init__(self, value: object) -> None:
        self._text = value.reveal() if isinstance(value, PostgresUrl) else str(value).strip()
        if not (parts := _SHAPE.fullmatch(self._text)):
            raise ValueError(  # without the value, in which a password cannot be told apart
                'it is not a URL such as "postgresql://glideway@db.example.org/glideway"; '
                "in a password, write @ as %40 and / as %2F"
            )
        pairs = [each.partition("=") for each in (parts["query"] or "").split("&")]
        keys = [unquote(key) for key, _, _ in pairs]
        self.has_password = bool(parts["password"]) or any(map(_SECRET_PARAMETER.search, keys))
        user = f"{parts['user']}@" if parts["user"] else ""
        query = "&".join("".join(pair) for pair in pairs if pair[0] in _SHOWN_PARAMETERS)
        self._shown = f"postgresql://{user}{parts['place']}{'?' * bool(query)}{query}"

    def reveal(self) -> str:
        """Returns the whole URL, for libpq alone."""
        return self._text

    def __repr__(self) -> str:
        return self._shown

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PostgresUrl) and other._text == self._text

    def __hash__(self) -> int:
        return hash(self._text)
