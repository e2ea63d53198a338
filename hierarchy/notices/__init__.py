"""Notices: telling users that their work is being slowed, or has been killed for memory.

The root decides (`episodes.py`), and has nodes deliver (`notifier.py`). What has been told is kept
in the cluster's events, which already outlive a root and a restart. See docs/notices.md.
"""
