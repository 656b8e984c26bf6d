"""The page of all sites."""
