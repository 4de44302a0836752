"""What a model is shown of a window, besides its prices. Nothing here imports torch."""
