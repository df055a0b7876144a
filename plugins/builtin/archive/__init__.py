"""Verifying lanes, and moving them between stores as CAR files."""

from olane.plugins.archive._lanes import Verified, export_lane, import_lanes, verify, verify_file

__all__ = ["Verified", "export_lane", "import_lanes", "verify", "verify_file"]
