//! The four promises, as properties. The shadow model checks them at every step.

use proptest::prelude::*;
use vmheap::Backend;

use crate::shadow::{Setup, Shadow, ops, setup};
use crate::support::{layout, trials};

proptest! {
    #![proptest_config(trials(300))]

    #[test]
    fn any_script_keeps_the_promises(setup in setup(48), ops in ops(120)) {
        Shadow::after(&setup, &ops).finish();
    }

    #[test]
    fn movable_blocks_fill_the_device(setup in setup(48), ops in ops(120)) {
        Shadow::after(&Setup { all_movable: true, remap: true, pools: 1, ..setup }, &ops).finish();
    }
}

proptest! {
    #![proptest_config(trials(40))]

    #[test]
    fn host_keeps_contents_and_decides_as_sim_does(setup in setup(20), ops in ops(80)) {
        let [mut host, mut sim] = [Backend::Host, Backend::Sim].map(|backend| Shadow::new(&setup, backend));
        for op in &ops {
            host.apply(op);
            sim.apply(op);
            prop_assert_eq!(layout(&host.heap), layout(&sim.heap));
            prop_assert_eq!((host.heap.work(), host.heap.stats()), (sim.heap.work(), sim.heap.stats()));
        }
        host.finish();
    }
}
