"""A batch and a rate for someone's own model, from pilots on a copy of it."""
