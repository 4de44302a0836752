"""The paper's slow path, which writes a rationale and forecast tokens through a LoRA adapter."""
