"""What the server fetches itself: the pool's demand, and reports in Pulsar's queues."""
