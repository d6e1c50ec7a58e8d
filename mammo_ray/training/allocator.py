"""Environment for a process that trains on a CPU. glibc reads it once, when the process starts."""

# glibc otherwise returns each step's activations to the kernel and faults them in again.
KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(2**32),
    "MALLOC_TRIM_THRESHOLD_": str(2**32),
    "MALLOC_TOP_PAD_": str(2**26),
}
