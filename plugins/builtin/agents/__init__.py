"""The agent broker: an address and an inbox for each coding-agent session."""
