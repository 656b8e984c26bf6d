"""Calls the API server through kubectl, which knows every way to log in."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Generic, TypeVar
from urllib.parse import urlencode, urlsplit

import msgspec
from msgspec import Raw, Struct, field

from glideway.client.schedulers.command import batches
from glideway.common.errors import SchedulerError
from glideway.common.runner import CommandError, Runner

T = TypeVar("T")
PAGE_SIZE = 1000
_NAMES_PER_CALL = 200
_KEEPS_PATH_SINCE = (1, 34)
_USER = re.compile(r'User ".*?"(?= cannot )')  # in a refusal, whose text may leave the site
_REFUSAL = re.compile(
    r"^(Error from server \((Forbidden|BadRequest|Invalid|NotFound|RequestEntityTooLarge)\)"
    r"|The \w+ .*is invalid|error: You must be logged in|The connection to .* was refused)",
    re.MULTILINE,
)


class ListMetadata(Struct):
    token: str = field(name="continue", default="")


class ObjectList(Struct, Generic[T]):
    """One page of a listing."""

    items: list[T]
    metadata: ListMetadata


def decode(output: str | bytes | Raw, kind: type[T]) -> T:
    """Parses kubectl's JSON output, or raises an error that quotes none of it."""
    try:
        return msgspec.json.decode(output, type=kind)
    except msgspec.DecodeError:  # the exception may quote what a user wrote
        raise SchedulerError(
            "kubectl printed output that is cut off or not in the form asked for; "
            "check that no wrapper changes its output"
        ) from None


def _decode_or(item: Raw, kind: type[T], salvage: Callable[[bytes], T] | None) -> T:
    try:
        return decode(item, kind)
    except SchedulerError:
        if not salvage:
            raise
        return salvage(bytes(item))


def answered(error: CommandError, *reasons: str) -> bool:
    """Whether the API server itself refused the request, for one of these reasons."""
    return any(f"Error from server ({reason})" in error.stderr for reason in reasons)


def is_refusal(error: CommandError) -> bool:
    """Whether a failed `create` has surely created nothing."""
    return error.code == 1 and bool(_REFUSAL.search(error.stderr))


class Api:
    """The core API of one cluster. Paths are relative to /api/v1."""

    def __init__(self, runner: Runner, context: str | None) -> None:
        self._runner = runner
        self._kubectl = ["kubectl", f"--context={context}"] if context else ["kubectl"]

    def get(self, path: str, **query: object) -> str:
        return self._run("get", "--raw", self._url(path, query))

    def each(
        self, path: str, kind: type[T], salvage: Callable[[bytes], T] | None = None, **query: object
    ) -> Iterator[T]:
        """Yields the objects of a listing, fetched a page at a time.

        `kubectl get pods` would gather them all in memory before it printed any. `salvage` makes
        what it can of an object that is not in the form of `kind`.
        """
        query["limit"] = PAGE_SIZE
        while True:
            page = decode(self.get(path, **query), ObjectList[Raw])
            yield from (_decode_or(item, kind, salvage) for item in page.items)
            if not page.metadata.token:
                return
            if page.metadata.token == query.get("continue"):
                raise SchedulerError(
                    "kubectl printed the same page of a listing twice; "
                    "check that no wrapper or proxy drops the query from its URLs"
                )
            query["continue"] = page.metadata.token

    def create(self, path: str, manifest: object, **query: object) -> str:
        query["fieldValidation"] = "Strict"
        return self._send("create", self._url(path, query), manifest)

    def delete_unchanged(self, path: str, uid: str, version: str) -> None:
        """Deletes an object unless it has changed or gone. The server checks that atomically."""
        options = {"preconditions": {"uid": uid, "resourceVersion": version}}
        try:
            self._send("delete", self._url(path, {}), options)
        except CommandError as error:
            if not answered(error, "Conflict", "NotFound"):
                raise

    def delete_pods(self, namespace: str, names: Sequence[str]) -> None:
        flags = f"--namespace={namespace}", "--wait=false", "--ignore-not-found"
        for some in batches(names, _NAMES_PER_CALL):
            self._run("delete", "pods", *flags, *some)

    def annotate_pods(
        self, namespace: str, label: str, values: Sequence[str], annotation: str
    ) -> None:
        """Sets `annotation`, given as name=value, on the pods whose label has one of the values."""
        for some in batches(values, _NAMES_PER_CALL):
            flags = f"--namespace={namespace}", f"--selector={label} in ({','.join(some)})"
            self._run("annotate", "pods", *flags, "--overwrite", annotation)

    @cached_property
    def _root(self) -> str:
        """The path of the server's URL, where we must put it before each request's path.

        Gateways choose the cluster by that path, and `--raw` drops it before kubectl 1.34.
        """
        try:
            url = self._run("config", "view", "--minify", "-o=jsonpath={..cluster.server}")
        except CommandError as error:
            if "current-context must exist" not in error.stderr:
                raise
            return ""  # in a pod, there is no kubeconfig
        path = urlsplit(url.strip()).path.rstrip("/") if "://" in url else ""
        return path if path and self._release() < _KEEPS_PATH_SINCE else ""

    def _release(self) -> tuple[int, ...]:
        if not (found := re.search(r"v(\d+)\.(\d+)", self._run("version", "--client"))):
            raise SchedulerError(
                "`kubectl version` printed no version; check that no wrapper changes its output"
            )
        return tuple(map(int, found.groups()))

    def _url(self, path: str, query: dict[str, object]) -> str:
        return f"{self._root}/api/v1/{path}?{urlencode(query)}".rstrip("?")

    def _send(self, verb: str, url: str, body: object) -> str:
        return self._run(verb, "--raw", url, "-f", "-", stdin=msgspec.json.encode(body).decode())

    def _run(self, *arguments: str, stdin: str = "") -> str:
        env = {"KUBERC": "off"}  # a user's kuberc could add flags, such as to ask before deleting
        try:
            return self._runner.run([*self._kubectl, *arguments], env=env, stdin=stdin)
        except CommandError as error:
            stderr = _USER.sub("this account", error.stderr)
            if not error.code or stderr == error.stderr:
                raise
            problem = f"exited with code {error.code}"
            raise CommandError("kubectl", problem, error.code, stderr, error.stdout) from None
