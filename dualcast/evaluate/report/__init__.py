"""A backtest as tables for the terminal, and as one HTML page."""
