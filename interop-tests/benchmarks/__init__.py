"""What `interop-tests/bench` runs."""
