"""The analyses and rewrite rules over FX graphs. `pipeline` and `merge` run them in order."""
