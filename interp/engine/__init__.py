"""Running a model. Everything reads and writes activations through `runner`, on the `fast` path or the `plain` one."""
