"""What is done between steps: recording, saving and showing progress."""
