"""The slow path: the prompt, what may be written, the writer, and the revision that a reply makes."""
