"""Sends machine reports as documents through the bulk API of OpenSearch or Elasticsearch."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct

from glideway.common.config.machine_reports import MachineReportSettings
from glideway.common.errors import SinkError
from glideway.server.sinks.batches import batches
from glideway.server.sinks.http import BATCH_BYTES, HttpTarget, basic_auth, excerpt
from glideway.server.sinks.machine_reports import kbase
from glideway.server.sinks.machine_reports.sink import LogService, MachineReportSink, Refusal

# Without these, the index would split names into words, and take some names for dates.
MAPPINGS = {
    "date_detection": False,
    "dynamic_templates": [
        {"names": {"match_mapping_type": "string", "mapping": {"type": "keyword"}}},
        {"fractions": {"match_mapping_type": "double", "mapping": {"type": "double"}}},
    ],
    "properties": {"timestamp": {"type": "date"}, "@timestamp": {"type": "date"}},
}
_PRIORITY = 200  # above Elasticsearch's own templates
# Errors in one document. Any other, such as a closed index or a full disk, is worth a retry.
_BAD_DOCUMENT = (
    *("mapper_parsing_exception", "document_parsing_exception"),
    "strict_dynamic_mapping_exception",
)
_FIXES = {401: "check `user` and `password_file`", 403: "give `user` the right to write the index"}


class _Failure(Struct):
    type: str = ""
    reason: str | None = None


class _Result(Struct):
    status: int
    error: _Failure = msgspec.field(default_factory=_Failure)


class _Item(Struct):
    index: _Result


class _BulkReply(Struct):
    items: list[_Item]


class OpenSearch(LogService):
    """A client of OpenSearch or Elasticsearch. It adds the index template if there is none."""

    title = "OpenSearch"
    setting = "opensearch"

    def __init__(self, settings: MachineReportSettings) -> None:
        super().__init__(settings)
        assert settings.opensearch
        headers = basic_auth(settings.user, settings.password_file) if settings.user else {}
        self._target = HttpTarget(settings.opensearch, headers, settings.ca_file, "OpenSearch")
        self._template = f"/_index_template/{settings.index}"

    def send(self, lines: Sequence[kbase.Line]) -> list[Refusal]:
        """Stores lines under their `report_id`, so a retry can safely repeat all of them."""
        if not lines:
            return []
        self._ensure_template()
        parts = batches(lines, BATCH_BYTES, lambda line: len(_action(line)))
        results = zip(lines, [each for part in parts for each in self._bulk(part)], strict=True)
        failed = [(line, result) for line, result in results if result.status not in (200, 201)]
        for _, result in failed:
            if result.error.type not in _BAD_DOCUMENT:
                count = f"{len(failed)} of {len(lines)} lines failed"
                raise SinkError(f"{self._cause(result)}; {count}; see its log")
        return [Refusal(line, self._cause(result)) for line, result in failed]

    def check(self) -> str:
        state = {
            200: "has the index template",
            403: "accepts the user, who may not manage index templates",
            404: "answers; the first report will add the index template",
        }
        return f"{self._target.name} {state[self._template_status()]}"

    def _template_status(self) -> int:
        status, reply = self._target.request("GET", self._template)
        if status not in (200, 403, 404):
            raise self._error(status, reply)
        return status

    def _ensure_template(self) -> None:
        """Adds the index template, unless one exists or the user may not manage templates.

        One that exists is never replaced, because the operator may have changed it.
        """
        if self._template_status() != 404:
            return
        patterns, template = [self.settings.index], {"mappings": MAPPINGS}
        body = {"index_patterns": patterns, "priority": _PRIORITY, "template": template}
        status, reply = self._target.request(
            "PUT", self._template, kbase.encode(body), "application/json"
        )
        if status not in (200, 403):
            raise self._error(status, reply)

    def _bulk(self, lines: Sequence[kbase.Line]) -> list[_Result]:
        """Returns each line's result. The request itself gets 200 even if every line failed."""
        body = b"".join(map(_action, lines))
        path = f"/{self.settings.index}/_bulk"
        status, reply = self._target.request("POST", path, body, "application/x-ndjson")
        try:
            items = msgspec.json.decode(reply, type=_BulkReply).items
        except (msgspec.DecodeError, UnicodeError):
            items = []
        if status != 200 or len(items) != len(lines):
            raise self._error(status, reply)
        return [item.index for item in items]

    def _cause(self, result: _Result) -> str:
        detail = excerpt(f"{result.status} {result.error.type}: {result.error.reason}".encode())
        return f"{self._target.name} refused a line ({detail})"

    def _error(self, status: int, reply: bytes) -> SinkError:
        fix = _FIXES.get(status, "see its log" if status >= 429 else "check `opensearch`")
        return SinkError(f"{self._target.name} answered {status} ({excerpt(reply)}); {fix}")


def _action(line: kbase.Line) -> bytes:
    return kbase.encode({"index": {"_id": line["report_id"]}}) + kbase.encode(line)


class OpenSearchSink(MachineReportSink):
    """Forwards machine reports to OpenSearch or Elasticsearch."""

    service = OpenSearch
    title = OpenSearch.title
