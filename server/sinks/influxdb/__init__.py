"""The InfluxDB sink, and the line protocol that `--influx` prints too."""
