"""`glideway demo`. It runs both a server and clients, so it lives here."""
