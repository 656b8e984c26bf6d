"""The wire protocol: everything that travels between a client and the server.

The names and the order of the fields are the formats on the wire and on disk. A field may be added
if it has a default, since readers ignore fields that they do not know.
"""

from glideway.common.messages.report import Resources

__all__ = ["Resources"]
