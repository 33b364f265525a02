"""What a job holds, as plain data and back: one file for each kind of object."""
