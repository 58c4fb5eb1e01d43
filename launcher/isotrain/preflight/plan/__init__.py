"""Predicts a layout's memory and traffic from the model's config alone."""
