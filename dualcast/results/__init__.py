"""What a forecast returns, as plain data, and its charts and files."""
