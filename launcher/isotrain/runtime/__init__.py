"""What plugins meet: the run, the hook specifications, and the manager that calls them."""
