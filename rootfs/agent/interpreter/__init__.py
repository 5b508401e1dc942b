"""The code interpreter: long-lived kernels in the workload, and the runs that the host sends them."""
