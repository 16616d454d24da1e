"""Data sets: each kind of source is a module here."""
