//! A GPU memory allocator that defragments by remapping physical memory.
