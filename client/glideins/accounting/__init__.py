"""Makes a record of each glidein, and keeps the ledger's charges."""
