//! Names for the numbers in `vmheap_prediction::rule`.

/// Compaction is off, a guard is held, a capture is open, or there is no request.
pub const VMHEAP_RULE_OFF: u32 = 0;
/// Peak reserved is under its threshold.
pub const VMHEAP_RULE_LITTLE_RESERVED: u32 = 1;
/// Allocated is under its threshold.
pub const VMHEAP_RULE_LITTLE_ALLOCATED: u32 = 2;
/// The largest free span exceeds the total requested.
pub const VMHEAP_RULE_ONE_SPAN_SUFFICES: u32 = 3;
/// The N largest free spans, for N requests, fall short of the total.
pub const VMHEAP_RULE_LARGEST_SPANS_FALL_SHORT: u32 = 4;
/// The batch was simulated.
pub const VMHEAP_RULE_SIMULATED: u32 = 5;
/// Nothing says that the batch will not fit.
pub const VMHEAP_RULE_UNDECIDED: u32 = 6;

const _: () = {
    use vmheap::Rule;
    assert!(VMHEAP_RULE_OFF == Rule::Off as u32);
    assert!(VMHEAP_RULE_LITTLE_RESERVED == Rule::LittleReserved as u32);
    assert!(VMHEAP_RULE_LITTLE_ALLOCATED == Rule::LittleAllocated as u32);
    assert!(VMHEAP_RULE_ONE_SPAN_SUFFICES == Rule::OneSpanSuffices as u32);
    assert!(VMHEAP_RULE_LARGEST_SPANS_FALL_SHORT == Rule::LargestSpansFallShort as u32);
    assert!(VMHEAP_RULE_SIMULATED == Rule::Simulated as u32);
    assert!(VMHEAP_RULE_UNDECIDED == Rule::Undecided as u32);
};
