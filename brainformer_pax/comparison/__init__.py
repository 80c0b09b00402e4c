"""Trains contenders on the same data and seeds at an equal budget: `brainformer compare`."""
