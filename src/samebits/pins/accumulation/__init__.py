"""The pin `ordered-accumulation`: indexed writes that land in the order of their indices, on any number of threads."""
