"""Turning models and exported programs into plain PyTorch, which runs without fastconv."""
