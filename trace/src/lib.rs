//! Allocation traces for vmheap: formats, recorder and replay.
