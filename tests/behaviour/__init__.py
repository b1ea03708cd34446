"""What holds under every hypervisor. AENV_VMM picks the one that runs."""
