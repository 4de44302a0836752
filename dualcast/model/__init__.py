"""The frozen backbone, the financial vocabulary, and the checkpoint that holds it."""
