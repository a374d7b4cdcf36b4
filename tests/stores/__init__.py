"""Object stores on loopback, for any test that needs one."""
