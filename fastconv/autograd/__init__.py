"""The autograd Functions, built on the ops."""
