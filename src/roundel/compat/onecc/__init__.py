"""ONE's `onecc`: its tools, configuration files and workflows. See `docs/from-one.md`."""
