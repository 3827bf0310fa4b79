"""What every floor shares: the extension, settings, the accuracy rule, timing and search."""
