"""What the server knows of each site."""
