"""The checks that need the model and the data, run before any rank starts."""
