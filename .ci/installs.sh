# Shared by the parts that install vmheap as users do. It needs $scratch.
#
# Those are release builds, but nothing here is timed, and optimising would be most of the run.
export CARGO_PROFILE_RELEASE_LTO=off CARGO_PROFILE_RELEASE_OPT_LEVEL=0 CARGO_PROFILE_RELEASE_CODEGEN_UNITS=16
export CARGO_INCREMENTAL=0

# They compile their dependencies once, in this folder. It is new for each run, and is never the checkout's own:
# Cargo would take the files of an unpacked copy for those that it has already built.
builds=${VMHEAP_CI_BUILDS:-$scratch/builds}
