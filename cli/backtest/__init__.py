"""`glideway backtest`. It needs both the client and the server, so it lives here."""
