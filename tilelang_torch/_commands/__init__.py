"""What `python -m tilelang_torch` runs. `tune` and `warm` are public functions too."""
