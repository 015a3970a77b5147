"""How ops are run: recording and replaying decode steps, and host memory."""
