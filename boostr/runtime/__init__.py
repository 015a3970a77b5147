"""How ops are run: recording and replaying decode steps, memory, and devices."""
