"""Programs import onert's errors and lower-level session from its extension, by this path."""
