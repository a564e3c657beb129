"""This process and its machine: cores, memory, files and threads."""
