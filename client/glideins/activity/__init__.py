"""What the pool's jobs did in a glidein, by its log."""
