"""Running lanes. The loop is in `runner.py`, and the crash rules are in `calls.py`."""
