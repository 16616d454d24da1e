"""Help for the author of a plugin: `bench new` writes one to start from, and `bench check` tests its contract."""
