"""The request queue, cluster state and placement. Pure: no clock, socket, thread or tensor."""
