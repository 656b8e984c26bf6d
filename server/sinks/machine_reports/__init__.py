"""Machine reports to Logstash and OpenSearch, sent by the server or by `glideway report`."""

from collections.abc import Iterator

from glideway.common.checks import Finding, examine
from glideway.common.config.machine_reports import MachineReportSettings
from glideway.server.sinks.machine_reports.logstash import Logstash
from glideway.server.sinks.machine_reports.opensearch import OpenSearch
from glideway.server.sinks.machine_reports.sink import LogService


def configured_services(table: MachineReportSettings) -> list[type[LogService]]:
    """Returns the services that a [machine_reports] table gives an address for."""
    services: list[type[LogService]] = [Logstash, OpenSearch]
    return [service for service in services if service.is_configured(table)]


def site_findings(table: MachineReportSettings) -> Iterator[Finding]:
    """Yields the rows of `glideway doctor` for a site that sends its machine reports itself."""

    def check(service: type[LogService]) -> Finding:
        return examine(service.title, lambda: service(table).check())

    return map(check, configured_services(table))
