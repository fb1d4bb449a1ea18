"""The ways in which a group's ranks post their records and learn one verdict."""
