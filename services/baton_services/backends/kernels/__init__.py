"""Triton kernels. Import a module only where it is used: the CPU build of torch comes without Triton."""
