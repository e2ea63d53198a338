"""A program that holds memory, for the tests of the memory guard here and in the guest."""


def holder_script(pause_s):
    """It holds the megabytes on each line of its input, and pauses so that the agent sees each."""
    return f"""
import sys, time
held = []
for line in sys.stdin:
    del held[int(line):]
    while len(held) < int(line):
        held.append(b"x" * (1 << 20))
        time.sleep({pause_s})
    print("holding", flush=True)
"""
