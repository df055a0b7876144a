"""Transports. `olane.plugins.transports.wire` speaks the protocol over any kind of link."""
