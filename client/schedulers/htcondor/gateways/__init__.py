"""What the adapter needs for glideins that go through a gateway: an HTCondor-CE or ARC."""
