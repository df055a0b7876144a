"""Tools at addresses, and the one path by which a call reaches them."""
