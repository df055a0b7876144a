"""The built-in stores, and the node that offers a store at `o://lane`."""
