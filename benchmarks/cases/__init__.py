"""The jobs of the speed benchmark. Each module's `JOBS` maps a name to a source of rows."""
