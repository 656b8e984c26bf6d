"""`glideway usage`: hours from the server or from a site's own records, in four formats."""
