"""Devices, the host and the GPU table. Nothing is imported here, so that the table loads without torch."""
