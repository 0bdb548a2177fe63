"""The meter and the decider, attached to other people's training. No formula lives here."""
