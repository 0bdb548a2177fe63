"""The ways to get the micro-batches' shares out of a pass."""

ENGINES = ("auto", "one_pass", "loop")
