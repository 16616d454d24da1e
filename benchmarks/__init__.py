"""Side-by-side measurements of speed and strength. They are not tests, and not part of the installed package."""
