"""Tracing a model without data: `summary` lists its convolutions, and `warmup` compiles them."""
