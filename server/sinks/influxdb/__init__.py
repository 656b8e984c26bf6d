"""The InfluxDB sink, and the line protocol that it shares with `--format influx`."""
