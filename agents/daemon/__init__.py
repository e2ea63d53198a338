"""The agent process. `startup.py` builds it, and `driver.py` runs the member state machine."""
