"""What a cycle adds for the kinds whose glideins go through a gateway."""
