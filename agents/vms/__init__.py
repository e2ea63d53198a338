"""The real I/O of VMs, with QEMU as the virtual machine monitor.

scheduling/vms/ decides, and `driver.py` performs its requests. `inside/` runs as a VM's user.
"""
