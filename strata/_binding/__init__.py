"""The engine's C ABI as Python objects, and the programs of ops that it runs."""
