"""From a registry entry to a model with weights and keys."""
