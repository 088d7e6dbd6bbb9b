//! Safe code cannot race, and the same calls on raw addresses do.

use std::process::Command;
use std::{env, mem};

use cudarc::driver::DevicePtr;
use vmheap::Error;
use vmheap::cudarc::{Buffer, stream_of};

use crate::{Outcome, Rig, address, raw, read, write};

#[test]
fn freed_memory_is_held_back_until_its_borrower_is_done() {
    let rig = Rig::new();
    let mut buffer = rig.zeroed();
    let old_address = address(&rig.compute, &buffer);
    write(&rig.copy, &mut buffer, &[1; 4]);
    drop(buffer);
    assert_ne!(address(&rig.compute, &rig.zeroed()), old_address);
    assert_eq!(rig.heap.stats().active.current, 512);

    rig.copy.synchronize().unwrap();
    rig.heap.trim().unwrap();
    assert_eq!(rig.heap.memory_reserved(), 0);
}

#[test]
fn an_address_kept_past_its_guard_races_with_the_next_tenant() {
    let rig = Rig::new();
    let buffer = rig.zeroed();
    let smuggled = address(&rig.compute, &buffer);
    rig.copy.join(&rig.compute).unwrap();
    rig.gpu.write(raw(&rig.copy), smuggled, 16);
    drop(buffer);
    rig.gpu.assert_clean();
    drop(Buffer::<u32>::zeroed(&rig.heap, &rig.compute, 4));
    rig.gpu.expect_violation("race");
    // The heap knows nothing of that write, and would unmap under it.
    rig.copy.synchronize().unwrap();
}

#[test]
fn a_first_loan_waits_for_the_last_tenant() -> Outcome {
    let rig = Rig::new();
    let old_address = address(&rig.compute, &rig.zeroed());
    let mut buffer = Buffer::<u32>::new(&rig.heap, &rig.compute, 4)?;
    write(&rig.copy, &mut buffer, &[1; 4]);
    assert_eq!(address(&rig.copy, &buffer), old_address);
    Ok(())
}

#[test]
fn an_address_taken_with_no_guard_races_with_the_last_tenant() -> Outcome {
    let rig = Rig::new();
    drop(rig.zeroed());
    let block = rig.heap.alloc(16)?;
    rig.gpu.write(raw(&rig.copy), block.address(), 16);
    rig.gpu.expect_violation("race");
    // The heap knows nothing of that write, and would unmap under it.
    rig.copy.synchronize().unwrap();
    Ok(())
}

#[test]
fn every_sequence_of_five_loans_on_three_streams_is_ordered_on_the_device() -> Outcome {
    let rig = Rig::new();
    let streams = [&rig.compute, &rig.copy, &rig.context.new_stream()?];
    let waits = rig.host_waits();
    // The first loan, to zero it, is the same in each.
    for sequence in 0..6_usize.pow(4) {
        let mut buffer = rig.zeroed();
        for choice in (0..4).map(|nth| sequence / 6_usize.pow(nth) % 6) {
            let stream = streams[choice / 2];
            if choice % 2 == 0 {
                let guard = buffer.on(stream)?;
                rig.gpu.read(raw(stream), guard.device_ptr(stream).0, 16);
            } else {
                stream.memset_zeros(&mut buffer.on_mut(stream)?)?;
            }
        }
        rig.gpu.assert_clean();
    }
    assert_eq!(rig.host_waits(), waits);
    Ok(())
}

#[test]
fn a_loan_waits_for_the_loan_before_and_not_for_later_work() -> Outcome {
    let rig = Rig::new();
    let mut buffer = rig.zeroed();
    write(&rig.copy, &mut buffer, &[1; 4]);
    rig.gpu.noop(raw(&rig.copy));
    let later = rig.copy.record_event(None)?;
    assert_eq!(read(&rig.compute, &buffer), [1; 4]);
    assert!(!later.try_is_complete()?);
    Ok(())
}

#[test]
fn a_stream_waits_once_for_a_write_however_often_it_borrows() -> Outcome {
    for is_writing in [false, true] {
        let rig = Rig::new();
        let mut buffer = rig.zeroed();
        drop(buffer.on_mut(&rig.copy)?);
        let before = rig.gpu.calls("cuStreamWaitEvent");
        for _ in 0..3 {
            match is_writing {
                true => drop(buffer.on_mut(&rig.compute)?),
                false => drop(buffer.on(&rig.compute)?),
            }
        }
        assert_eq!(rig.gpu.calls("cuStreamWaitEvent") - before, 1);
    }
    Ok(())
}

#[test]
fn halves_lent_at_once_are_both_awaited() -> Outcome {
    let rig = Rig::new();
    let mut buffer = rig.zeroed();
    for back_is_written in [true, false] {
        let (mut front, mut back) = buffer.view_mut().split_at(2)?;
        let mut writing = front.on_mut(&rig.copy)?;
        match back_is_written {
            true => rig.compute.memcpy_htod(&[3, 4], &mut back.on_mut(&rig.compute)?)?,
            false => drop(back.view().on(&rig.compute)?),
        }
        rig.copy.memcpy_htod(&[1, 2], &mut writing)?;
        drop(writing);
        assert_eq!(read(&rig.compute, &buffer), [1, 2, 3, 4]);
    }
    Ok(())
}

#[test]
fn a_reader_of_one_half_later_waits_for_the_writer_of_the_other() -> Outcome {
    let rig = Rig::new();
    let mut buffer = rig.zeroed();
    let (mut front, back) = buffer.view_mut().split_at(2)?;
    let reading = back.view().on(&rig.compute)?;
    rig.copy.memcpy_htod(&[1, 2], &mut front.on_mut(&rig.copy)?)?;
    drop(reading);
    assert_eq!(read(&rig.compute, &buffer), [1, 2, 0, 0]);
    Ok(())
}

#[test]
fn a_guard_given_to_another_stream_is_awaited_at_both_ends() -> Outcome {
    let rig = Rig::new();
    let mut buffer = rig.zeroed();
    let old_address = address(&rig.compute, &buffer);
    rig.copy.memset_zeros(&mut buffer.on_mut(&rig.compute)?)?;
    drop(buffer);
    assert_eq!(address(&rig.compute, &rig.zeroed()), old_address);
    Ok(())
}

#[test]
fn a_misplaced_guard_whose_stream_cannot_be_awaited_gives_no_address() -> Outcome {
    let rig = Rig::new();
    let buffer = rig.zeroed();
    let guard = buffer.on(&rig.compute)?;
    rig.gpu.fail_nth("cuStreamSynchronize", 1, 1);
    assert_eq!(guard.device_ptr(&rig.copy).0, 0);
    assert!(rig.context.check_err().is_err());
    Ok(())
}

#[test]
fn a_forgotten_guard_leaks_its_memory_and_is_still_awaited() -> Outcome {
    // It leaks streams whose handles the driver gives out again after a reset, so it needs its own process.
    const ALONE: &str = "VMHEAP_TEST_ALONE";
    if env::var_os(ALONE).is_none() {
        let output = Command::new(env::current_exe()?).arg("a_forgotten_guard").env(ALONE, "1").output()?;
        assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "{output:?}");
        return Ok(());
    }
    let rig = Rig::new();
    rig.gpu.allow_leaks();
    let mut buffer = rig.zeroed();
    write(&rig.copy, &mut buffer, &[9; 4]);
    let mut guard = buffer.on_mut(&rig.copy)?;
    rig.copy.memcpy_htod(&[1; 4], &mut guard)?;
    mem::forget(guard);
    assert_eq!(read(&rig.compute, &buffer), [1; 4]);

    // The end of a later loan is not the end of one that is still open.
    let guard = buffer.on(&rig.copy)?;
    drop(buffer.on(&rig.copy)?);
    rig.gpu.read(raw(&rig.copy), guard.device_ptr(&rig.copy).0, 16);
    mem::forget(guard);
    write(&rig.compute, &mut buffer, &[2; 4]);

    drop(buffer);
    rig.context.synchronize()?;
    rig.heap.trim()?;
    assert_eq!(rig.heap.stats().active.current, 512);
    Ok(())
}

#[test]
fn a_retired_stream_gets_no_loan_and_an_open_one_turns_synchronous() -> Outcome {
    let rig = Rig::new();
    let mut buffer = Buffer::<u32>::new(&rig.heap, &rig.copy, 4)?;
    let mut guard = buffer.on_mut(&rig.copy)?;
    stream_of(&rig.copy)?.retire()?;
    rig.copy.memset_zeros(&mut guard)?;
    drop(guard);
    assert!(matches!(buffer.on(&rig.copy), Err(Error::RetiredStream)));
    drop(buffer);
    assert!(rig.heap.trim()? > 0);
    Ok(())
}
