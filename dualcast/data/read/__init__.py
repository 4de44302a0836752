"""From files and frames, as people keep them, to prices and news."""
