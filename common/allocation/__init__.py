"""How the pool's demand is shared among sites. A site with a `demand_file` runs this too."""
