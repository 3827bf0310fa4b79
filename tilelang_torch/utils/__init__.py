"""A path by which TileLang programs import names."""
