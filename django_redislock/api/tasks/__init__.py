"""Tasks that come back when their lock is busy, and tasks that are queued once.

A sender goes through `requests`, and a worker through `runs` and `deliveries`. They meet in a
message's note (`messages`) and in a mark (`marks`). `django_redislock.tasks` is the way in.
"""
