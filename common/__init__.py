"""What the client and the server share: messages, units, names, settings and errors."""

VERSION = "0.1.0"
