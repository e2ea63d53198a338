"""The location services: how far apart hosts are, and which hosts have a file's data.

They follow the two services of the Tashi cluster manager. Start at `Locations`, in `service.py`.
"""
