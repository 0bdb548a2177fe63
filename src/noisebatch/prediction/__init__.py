"""Using a finished run on new inputs."""
