"""From stored outcomes to rates, flags and exports. Nothing here imports torch."""
