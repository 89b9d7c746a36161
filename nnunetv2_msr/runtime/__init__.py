"""Threads, start-up and exit of a process."""
