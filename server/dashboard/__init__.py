"""The server's web pages. They are rendered here, and one small script keeps them up to date."""
