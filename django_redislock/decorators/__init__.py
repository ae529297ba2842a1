"""Wrapping a call in a lock: functions, views, streams and commands."""
