"""Many lanes: the supervisor that owns them, the manager, and `Lane`, the handle to one."""
