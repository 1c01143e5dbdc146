"""Measures each stage beside the peers, on the same data and machine. See docs/performance.md."""
