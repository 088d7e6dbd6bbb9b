//! A second process with a heap of its own, which a test drives by one line for each command.

use std::io::{BufRead, BufReader, Lines, Write, stdin};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use std::time::Duration;
use std::{env, thread};

use rustix::process::{Pid, Resource, Rlimit, Signal, WaitOptions, kill_process, setrlimit, waitpid};
use strict_gpu::Gpu;
use vmheap::{Block, Config, Heap, Imported, ShareHandle, Stream};

use crate::rig::*;

const IS_PEER: &str = "VMHEAP_TEST_PEER";
/// Marks the peer's answers among the test harness's own output.
const ANSWER: &str = "peer says: ";

pub fn to_hex(handle: &ShareHandle) -> String {
    handle.to_bytes().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn from_hex(text: &str) -> ShareHandle {
    let byte = |at| u8::from_str_radix(&text[at..at + 2], 16).expect(text);
    ShareHandle::from_bytes(&(0..text.len()).step_by(2).map(byte).collect::<Vec<_>>()).unwrap()
}

pub struct Peer {
    child: Child,
    output: Lines<BufReader<ChildStdout>>,
}

impl Peer {
    pub fn new() -> Self {
        Self::with_flags(&[])
    }

    pub fn with_flags(flags: &[(&str, &str)]) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", "sharing::peer::obey", "--ignored", "--nocapture"]);
        command.env(IS_PEER, "1").envs(flags.iter().copied()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        Self { output: BufReader::new(child.stdout.take().unwrap()).lines(), child }
    }

    /// The answer to a command, which is empty if it has nothing to say.
    pub fn ask(&mut self, command: &str) -> String {
        writeln!(self.child.stdin.as_ref().unwrap(), "{command}").unwrap();
        let answer = self.output.find_map(|line| Some(line.unwrap().split_once(ANSWER)?.1.to_owned()));
        answer.unwrap_or_else(|| panic!("the peer ended on `{command}`"))
    }

    #[track_caller]
    pub fn run(&mut self, command: &str) -> &mut Self {
        assert_eq!(self.ask(command), "", "{command}");
        self
    }

    /// Has it allocate, stamp and export a block.
    pub fn export(&mut self, size: u64, seed: u32) -> ShareHandle {
        from_hex(&self.ask(&format!("export {size} {seed}")))
    }

    #[track_caller]
    pub fn import(&mut self, handle: &ShareHandle) -> &mut Self {
        self.run(&format!("import {}", to_hex(handle)))
    }

    #[track_caller]
    pub fn fails_to_import(&mut self, handle: &ShareHandle, words: &str) {
        let answer = self.ask(&format!("import {}", to_hex(handle)));
        assert!(answer.contains(words), "{answer:?}");
    }

    /// Returns once it has stopped.
    pub fn stop(&self) {
        kill_process(Pid::from_child(&self.child), Signal::STOP).unwrap();
        waitpid(Some(Pid::from_child(&self.child)), WaitOptions::UNTRACED).unwrap();
    }

    pub fn resume(&self) {
        kill_process(Pid::from_child(&self.child), Signal::CONT).unwrap();
    }

    /// Returns once it is dead. A child that it has forked lives until this `Peer` is dropped.
    pub fn kill(&mut self) {
        // Waiting closes the input, for which that child waits.
        let input = self.child.stdin.take();
        self.child.kill().unwrap();
        self.child.wait().unwrap();
        self.child.stdin = input;
    }
}

impl Drop for Peer {
    /// A peer that is still there must end with no violation of the driver's rules and no leak.
    fn drop(&mut self) {
        if thread::panicking() {
            self.kill();
        } else if self.child.try_wait().unwrap().is_none() {
            assert!(self.child.wait().unwrap().success(), "the peer failed");
        }
    }
}

/// The peer's side. The heap is made at its first use, so that commands before that can shape the device.
#[derive(Default)]
struct Process {
    imports: Vec<Imported>,
    blocks: Vec<Block>,
    heap: Option<Heap>,
}

impl Process {
    fn heap(&mut self) -> Heap {
        let new = || Heap::cuda(Stream::cuda(0).unwrap(), Config::from_env().unwrap()).unwrap();
        self.heap.get_or_insert_with(new).clone()
    }

    fn obey(&mut self, gpu: &Gpu, command: &str) -> vmheap::Result<String> {
        let number = |text: &str| text.parse::<u64>().unwrap();
        match command.split(' ').collect::<Vec<_>>()[..] {
            ["set", setting, value] => _ = gpu.set(setting, value),
            ["export", size, seed] => {
                let heap = self.heap();
                let block = gpu.stamped(heap.on(heap.default_stream()), number(size), number(seed) as u32);
                let handle = block.export()?;
                self.blocks.push(block);
                return Ok(to_hex(&handle));
            }
            ["import", handle] => {
                let imported = self.heap().import(&from_hex(handle))?;
                self.imports.push(imported);
            }
            ["device", handle] => return Ok(from_hex(handle).device()?.to_string()),
            // These are about the last import, and leave their work unfinished.
            ["verify", seed] => {
                gpu.verify(self.heap().default_stream(), self.imports.last().unwrap(), number(seed) as u32)
            }
            ["stamp", seed] => {
                gpu.stamp(self.heap().default_stream(), self.imports.last().unwrap(), number(seed) as u32)
            }
            ["close"] => self.imports.clear(),
            ["open-and-abandoned"] => {
                let counts = self.blocks.iter().filter_map(|block| block.import_counts().unwrap());
                let sums = counts.fold((0, 0), |sums, it| (sums.0 + it.open, sums.1 + it.abandoned));
                return Ok(format!("{sums:?}"));
            }
            ["awaiting-after-free"] => {
                self.blocks.clear();
                return Ok(awaiting(&self.heap()).to_string());
            }
            ["limit-files", count] => {
                let limit = Some(number(count));
                setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit }).unwrap();
            }
            // SAFETY: no precondition.
            ["become", user] => assert_eq!(unsafe { libc::seteuid(number(user) as u32) }, 0),
            ["fork"] => fork_a_child_that_lingers(),
            ["exit"] => {
                println!("{ANSWER}");
                gpu.set("shut_down_at_exit", 1);
                std::process::exit(0);
            }
            // Whoever lets go of the heap last is left waiting in the driver.
            ["drop-heap-under-stalled-work"] => {
                let (heap, block) = (self.heap.take().unwrap(), self.blocks.pop().unwrap());
                gpu.stall(raw(heap.default_stream()));
                gpu.stamp(heap.default_stream(), &block, 0);
            }
            ["exit-slowly"] => exit_while_blocked(gpu, Some(Duration::from_millis(200))),
            ["exit-while-stuck"] => exit_while_blocked(gpu, None),
            _ => panic!("no such command: {command}"),
        }
        gpu.assert_clean();
        Ok(String::new())
    }
}

fn wait_for_input_to_close() {
    // SAFETY: the pointer is to one `pollfd`.
    unsafe { libc::poll(&mut libc::pollfd { fd: 0, events: 0, revents: 0 }, 1, 60_000) };
}

/// As a data loader's worker does, it keeps whatever it has inherited. It ends when the test closes its input.
fn fork_a_child_that_lingers() {
    // SAFETY: the child makes only system calls.
    unsafe {
        if libc::fork() == 0 {
            wait_for_input_to_close();
            libc::_exit(0);
        }
    }
}

/// Set for [`late_exit_handler`].
static EXITING_GPU: AtomicPtr<Gpu> = AtomicPtr::new(std::ptr::null_mut());

/// Exits while a thread is blocked in the driver, which lets it go after `delay`, or never.
fn exit_while_blocked(gpu: &Gpu, delay: Option<Duration>) -> ! {
    gpu.wait_until_blocked(1);
    EXITING_GPU.store(std::ptr::from_ref(gpu).cast_mut(), Relaxed);
    thread::scope(|scope| {
        if let Some(delay) = delay {
            scope.spawn(move || {
                thread::sleep(delay);
                gpu.resume_all();
            });
        }
        std::process::exit(0)
    })
}

/// Runs after vmheap's, as the driver's would. It answers with the bytes on the device, and lingers until the input closes.
extern "C" fn late_exit_handler() {
    // SAFETY: the guard lives in a frame that `exit` never leaves.
    if let Some(gpu) = unsafe { EXITING_GPU.load(Relaxed).as_ref() } {
        println!("{ANSWER}{}", gpu.live().bytes);
        wait_for_input_to_close();
    }
}

#[test]
#[ignore = "it is the second process of the other tests"]
fn obey() {
    if env::var_os(IS_PEER).is_none() {
        return;
    }
    // A test that is killed must not leave a stopped peer behind.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    let gpu = Gpu::new();
    // SAFETY: no precondition.
    unsafe { libc::atexit(late_exit_handler) };
    let mut process = Process::default();
    for command in stdin().lines() {
        let answer = process.obey(&gpu, &command.unwrap()).unwrap_or_else(|error| error.to_string());
        println!("{ANSWER}{answer}");
    }
}
