"""`ONERANK_VERIFY`, which compares a compiled call with the plain one."""
