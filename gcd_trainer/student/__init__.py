"""The trainer: model, token cache, losses and loop. The only package that imports torch."""
