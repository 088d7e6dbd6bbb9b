//! Address bookkeeping and compaction planning for vmheap.
