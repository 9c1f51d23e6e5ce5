"""The MPI back end: communicators, collectives, shared memory and the deadlock monitor."""
