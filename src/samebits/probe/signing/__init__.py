"""Says what a record was made on and by: the platform, how that rounds, and the program."""
