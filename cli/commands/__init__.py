"""The commands. Each parses its flags, calls the client or the server, and prints."""
