"""One lane: its rules, its loop and its calls. Start with `runner.py`, then `calls.py`."""
