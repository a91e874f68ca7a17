"""Which way a call goes: arguments, autocast, autograd and the custom ops."""
