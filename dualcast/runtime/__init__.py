"""The fast path, from windows of prices to quantiles and paths: natively on a CPU, or on torch."""
