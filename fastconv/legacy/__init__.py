"""Readers of the pickles and tuning files that earlier releases stored."""
