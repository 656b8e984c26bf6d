"""What a site may start: its caps, and the limits and maintenance of its partitions."""
