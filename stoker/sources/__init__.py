"""Object stores: paged listings and reads pinned to a version."""
