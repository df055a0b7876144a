"""What every room speaks in: addresses, errors, limits, conversations, and the outside world."""
