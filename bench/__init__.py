"""Benchmarks. `make bench` runs them all; `make bench ONLY="loops gateways"` runs some."""
