//! The ways in which a plan can be wrong.

/// What is wrong with a plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each message says it")]
pub enum Fault {
    #[error("it reserves more than the capacity")]
    ExceedsCapacity,
    #[error("it uses a chunk that is not there")]
    NoSuchChunk,
    #[error("it maps a slot that is mapped, or has no address")]
    SlotUnavailable,
    #[error("it gives a chunk two addresses, with late unmap off")]
    Aliases,
    #[error("it unmaps a slot that is not stale")]
    UnmapsNonStale,
    #[error("it unmaps an address before its uses have finished")]
    UnmapsInUse,
    #[error("it takes bytes that are not free")]
    NotFree,
    #[error("it touches bytes without waiting for another stream's use of them")]
    MissingWait,
    #[error("it loses track of a stream's unfinished use of a chunk")]
    ForgetsUse,
    #[error("it gives a chunk two homes")]
    SecondHome,
    #[error("it moves a block that is fixed, pinned, or not there")]
    MovesFixed,
    #[error("a copy overlaps itself")]
    CopyOverlapsItself,
    #[error("it touches an unmapped address")]
    TouchesUnmapped,
    #[error("it takes memory from an address that a graph needs")]
    DisturbsGraph,
    #[error("it moves or takes a registered block, or remaps or unmaps a chunk of registered memory")]
    DisturbsRegistration,
    #[error("it remaps, unmaps, waits, copies or takes another stream's bytes without permission")]
    NotPermitted,
    #[error("it sleeps or wakes in an arena that is open, or does anything else in one that is asleep")]
    WrongSleepState,
    #[error("it sleeps or wakes in an arena that has pins or stale slots")]
    SleepsInUse,
    #[error("it takes a chunk off the device, or brings it back, out of order")]
    SkipsStage,
    #[error("a block does not keep its contents")]
    LosesContents,
    #[error("it does not leave the span that was asked for")]
    NoRoom,
}

/// A fault, and the step that commits it. Those found at the end have the number of steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("step {step} of a plan is wrong: {fault}")]
pub struct Rejection {
    /// Counted from 0.
    pub step: usize,
    /// What is wrong.
    pub fault: Fault,
}
