//! Talks to the security processor (FSP) of a Hopper or Blackwell card, which stores the confidential-computing
//! settings.
//!
//! A message is two header words and a body. Hopper takes messages through a window on the processor's memory, and
//! Blackwell through a mailbox.

use anyhow::{Result, bail, ensure};

use super::wait_until;
use crate::gpu::worker::access::Mapping;

/// A message of one packet, and then NVIDIA's vendor id with the kind of message that reads and writes settings.
const REQUEST_HEADERS: [u32; 2] = [0xc000_0000, 0x1310_de7e];
const READ_SETTING: u32 = 0x020c;
const WRITE_SETTING: u32 = 0x020d;
const MAX_REPLY_BYTES: u32 = 1024;
const NO_ANSWER: &str = "its security processor does not answer";

/// Hopper's registers for channel 2, which is the one for host tools.
mod window {
    pub const CONTROL: usize = 0x8f_2ad0;
    pub const DATA: usize = 0x8f_2ad4;
    pub const REQUEST_HEAD: usize = 0x8f_2c10;
    pub const REQUEST_TAIL: usize = 0x8f_2c14;
    pub const REPLY_HEAD: usize = 0x8f_2c90;
    pub const REPLY_TAIL: usize = 0x8f_2c94;
    /// Where the channel's messages are in the processor's memory.
    pub const START: u32 = 2048;
    /// Each read or write of `DATA` moves on by one word.
    pub const ADVANCE: u32 = 3 << 24;
}

/// Blackwell's registers for port 0.
mod mailbox {
    pub const REPLY_STATUS: usize = 0x8f_1f04;
    pub const REPLY_DATA: usize = 0x8f_1f08;
    pub const REQUEST_STATUS: usize = 0x8f_1f84;
    pub const REQUEST_DATA: usize = 0x8f_1f88;
    pub const LENGTH: u32 = 0xf_ffff;
    pub const NEW_MESSAGE: u32 = 1 << 20;
    pub const READY: u32 = 1 << 24;
    pub const HAS_CREDIT: u32 = 1 << 26;
}

pub struct SecurityProcessor<'a> {
    pub registers: &'a Mapping,
    pub has_mailbox: bool,
}

impl SecurityProcessor<'_> {
    /// Turns a setting off. Settings are kept in flash memory, so a setting that is already off is not written again.
    pub fn turn_off(&self, setting: u32) -> Result<()> {
        let value = self.send_request(&[setting << 16 | READ_SETTING])?;
        // Only the lower half of the word has a meaning.
        if value.first().is_none_or(|word| word & 0xffff != 0) {
            self.send_request(&[setting << 16 | WRITE_SETTING, 0])?;
        }
        Ok(())
    }

    /// Returns the body of the reply.
    fn send_request(&self, body: &[u32]) -> Result<Vec<u32>> {
        let request = [&REQUEST_HEADERS, body].concat();
        let reply =
            if self.has_mailbox { self.exchange_by_mailbox(&request)? } else { self.exchange_by_window(&request)? };
        // After the headers come an id, the kind of the request, and an error code.
        match reply[..] {
            [_, _, _, _, 0, ref body @ ..] => Ok(body.to_vec()),
            [_, _, _, _, code, ..] => bail!("its security processor refuses with the code {code:#x}"),
            _ => bail!("its security processor gives a reply that is too short"),
        }
    }

    fn read(&self, register: usize) -> u32 {
        self.registers.read(register)
    }

    fn read_words(&self, register: usize, bytes: u32) -> Vec<u32> {
        (0..bytes.min(MAX_REPLY_BYTES) / 4).map(|_| self.read(register)).collect()
    }

    /// A tail points at the last word of its message. A queue whose head equals its tail is empty.
    fn exchange_by_window(&self, request: &[u32]) -> Result<Vec<u32>> {
        use window::*;
        ensure!(wait_until(|| self.read(REQUEST_HEAD) == self.read(REQUEST_TAIL)), NO_ANSWER);
        self.registers.write(CONTROL, START | ADVANCE);
        for word in request {
            self.registers.write(DATA, *word);
        }
        self.registers.write(REQUEST_TAIL, START + 4 * (request.len() as u32 - 1));
        self.registers.write(REQUEST_HEAD, START);

        ensure!(wait_until(|| self.read(REPLY_HEAD) != self.read(REPLY_TAIL)), NO_ANSWER);
        let head = self.read(REPLY_HEAD);
        let bytes = self.read(REPLY_TAIL).wrapping_sub(head).wrapping_add(4);
        self.registers.write(CONTROL, START | ADVANCE);
        let reply = self.read_words(DATA, bytes);
        self.registers.write(REPLY_TAIL, head);
        Ok(reply)
    }

    /// One credit covers 16 words, which is more than any request here has.
    fn exchange_by_mailbox(&self, request: &[u32]) -> Result<Vec<u32>> {
        use mailbox::*;
        ensure!(wait_until(|| self.read(REQUEST_STATUS) & READY != 0), NO_ANSWER);
        self.registers.write(REQUEST_STATUS, NEW_MESSAGE | (4 * request.len() as u32));
        ensure!(wait_until(|| self.read(REQUEST_STATUS) & HAS_CREDIT != 0), NO_ANSWER);
        for word in request {
            self.registers.write(REQUEST_DATA, *word);
        }

        ensure!(wait_until(|| self.read(REPLY_STATUS) & READY != 0), NO_ANSWER);
        Ok(self.read_words(REPLY_DATA, self.read(REPLY_STATUS) & LENGTH))
    }
}
