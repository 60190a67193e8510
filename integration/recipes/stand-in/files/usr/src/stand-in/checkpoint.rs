//! The driver's checkpoint calls. As in the real driver, a thread in each CUDA process does the work for the caller.
//!
//! The caller writes a line to one pipe of that process, and reads the answer from another. It reaches both through
//! /proc, which also works for a process in a container. While /etc/stand-in-forgets exists, a restore fails after a
//! reload of the module, as it may with a real driver.

use std::ffi::c_int;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::MutexGuard;
use std::thread;

use crate::calls::{INVALID_VALUE, Outcome};
use crate::card::{self, NVIDIA};
use crate::devices;
use crate::memory::Memory;

const REQUEST_DESCRIPTOR: c_int = 1000;
const ANSWER_DESCRIPTOR: c_int = 1001;
const O_CLOEXEC: c_int = 0x8_0000;
const NOT_INITIALIZED: c_int = 3;
const ILLEGAL_STATE: c_int = 401;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Running,
    Locked,
    Checkpointed,
}

unsafe extern "C" {
    fn pipe(ends: &mut [Option<OwnedFd>; 2]) -> c_int;
    fn dup3(old: c_int, new: c_int, flags: c_int) -> c_int;
}

/// Makes a pipe whose one descriptor, with this number, is open for both reading and writing.
fn pipe_at(number: c_int) -> io::Result<File> {
    let mut ends = [None, None];
    // SAFETY: the call writes two new descriptors, and `Option<OwnedFd>` has the layout of a descriptor.
    unsafe { pipe(&mut ends) };
    let reader = ends[0].as_ref().ok_or_else(io::Error::last_os_error)?;
    let both = File::options().read(true).write(true).open(format!("/proc/self/fd/{}", reader.as_raw_fd()))?;
    // SAFETY: no test program has this many files, so nothing else owns the new descriptor.
    Ok(unsafe { File::from_raw_fd(dup3(both.as_raw_fd(), number, O_CLOEXEC)) })
}

pub fn start_thread() {
    let requests = pipe_at(REQUEST_DESCRIPTOR).expect("a pipe can be made");
    let mut answers = pipe_at(ANSWER_DESCRIPTOR).expect("a pipe can be made");
    let serve = move || {
        let mut process = Process { state: State::Running, cards: Vec::new() };
        for request in BufReader::new(requests).lines().map_while(Result::ok) {
            let code = process.handle(&request).err().unwrap_or(0);
            answers.write_all(format!("{code} {}\n", process.state as c_int).as_bytes()).ok();
        }
    };
    thread::Builder::new().name("cuda00001400006".to_owned()).spawn(serve).expect("a thread can be started");
}

struct Process {
    state: State,
    /// Holding each card's memory makes the process's own calls wait.
    cards: Vec<MutexGuard<'static, Memory>>,
}

impl Process {
    fn handle(&mut self, request: &str) -> Outcome {
        let (command, pairs) = request.split_once(' ').unwrap_or((request, ""));
        self.state = match (command, self.state) {
            ("state", state) => state,
            ("lock", State::Running) => {
                self.cards = devices::all()?
                    .iter()
                    .map(|device| device.memory.lock().expect("a panic ends the process"))
                    .collect();
                State::Locked
            }
            ("checkpoint", State::Locked) => {
                self.cards.iter_mut().for_each(|memory| memory.release());
                State::Checkpointed
            }
            ("restore", State::Checkpointed) => {
                self.cards.iter_mut().try_for_each(|memory| restore(memory, pairs))?;
                State::Locked
            }
            ("unlock", State::Locked) => {
                self.cards.clear();
                State::Running
            }
            _ => return Err(ILLEGAL_STATE),
        };
        Ok(())
    }
}

/// `pairs` has `OLD=NEW` for each card, as 32 digits each. Without a pair, the card must still have its old UUID.
fn restore(memory: &mut Memory, pairs: &str) -> Outcome {
    let digits = |uuid: &str| uuid.replace("GPU-", "").replace('-', "");
    let old = digits(&memory.uuid);
    let new = pairs.split(' ').find_map(|pair| pair.strip_prefix(&format!("{old}="))).unwrap_or(&old);
    if new != old && fs::exists("/etc/stand-in-forgets").unwrap_or(false) {
        return Err(INVALID_VALUE);
    }
    let has_uuid = |address: &String| card::uuid(address).is_some_and(|uuid| digits(&uuid) == new);
    let address = card::addresses(NVIDIA).into_iter().find(has_uuid).ok_or(INVALID_VALUE)?;
    memory.restore(&address).map_err(|_| NOT_INITIALIZED)
}

/// The caller's side: sends a request to a process, and returns that process's state afterwards.
pub fn send(pid: c_int, request: &str) -> Result<c_int, c_int> {
    devices::all()?;
    let exchange = || {
        let path = |descriptor| format!("/proc/{pid}/fd/{descriptor}");
        let mut answers = BufReader::new(File::open(path(ANSWER_DESCRIPTOR))?);
        File::options().write(true).open(path(REQUEST_DESCRIPTOR))?.write_all(format!("{request}\n").as_bytes())?;
        let mut answer = String::new();
        answers.read_line(&mut answer).map(|_| answer)
    };
    let answer = exchange().map_err(|_| NOT_INITIALIZED)?;
    match answer.split_whitespace().filter_map(|number| number.parse().ok()).collect::<Vec<_>>()[..] {
        [0, state] => Ok(state),
        [code, _] => Err(code),
        _ => Err(NOT_INITIALIZED),
    }
}

/// Makes a call whose arguments have `named` words that may be other than zero.
pub fn call(pid: c_int, request: &str, arguments: &[u64; 8], named: usize) -> Outcome {
    if arguments[named..].iter().any(|word| *word != 0) {
        return Err(INVALID_VALUE);
    }
    send(pid, request).map(drop)
}

/// The arguments begin with a pointer to pairs of UUIDs, and the number of those pairs.
pub unsafe fn call_restore(pid: c_int, arguments: &[u64; 8]) -> Outcome {
    let mut request = "restore".to_owned();
    for index in 0..arguments[1] as usize {
        // SAFETY: the caller gives that many pairs.
        let [old, new] = unsafe { (arguments[0] as *const [[u8; 16]; 2]).add(index).read() }.map(u128::from_be_bytes);
        request += &format!(" {old:032x}={new:032x}");
    }
    call(pid, &request, arguments, 2)
}
