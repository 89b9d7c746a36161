"""Jobs that run in their own processes: their definitions, their implementations, and the executors."""
