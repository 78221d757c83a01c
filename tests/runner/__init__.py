"""The program behind tests/run: it chooses tests within a time budget, and has nextest run them."""
