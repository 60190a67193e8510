//! The protocol of QEMU's `x-pci-proxy-dev`, which forwards a PCI function's accesses to another process.
//!
//! A message is a command (4 bytes and 4 of padding), the length of its body (8 bytes), and the body.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

use super::Cards;
use super::config_space::{ConfigSpace, Effect};

const REPLY: u64 = 1;
const CONFIG_WRITE: u32 = 2;
const CONFIG_READ: u32 = 3;
const BAR_WRITE: u32 = 4;
const BAR_READ: u32 = 5;
const BUS_RESET: u32 = 7;

fn read_little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |value, byte| value << 8 | u64::from(*byte))
}

/// Serves one function of the card `index`, until QEMU exits.
pub fn serve(mut qemu: UnixStream, cards: &Cards, index: usize, function: usize) -> io::Result<()> {
    let mut config = ConfigSpace::new(&cards.lock()[index].model, function);
    loop {
        let mut header = [0; 16];
        qemu.read_exact(&mut header)?;
        let mut body = vec![0; read_little_endian(&header[8..]) as usize];
        qemu.read_exact(&mut body)?;
        let field = |offset: usize, bytes: usize| read_little_endian(&body[offset..][..bytes]);
        let mut answer = 0;
        match read_little_endian(&header[..4]) as u32 {
            CONFIG_READ => answer = config.read(field(0, 4) as usize, field(8, 4) as usize).into(),
            CONFIG_WRITE => {
                if config.write(field(0, 4) as usize, field(4, 4) as u32, field(8, 4) as usize) == Effect::Reset {
                    cards.reset(index);
                }
            }
            BAR_READ => {
                let (bar, offset) = config.decode(field(0, 8));
                for word in 0..field(16, 4).div_ceil(4) {
                    answer |= u64::from(cards.lock()[index].read(bar, offset + 4 * word)) << (32 * word);
                }
            }
            BAR_WRITE => {
                let (bar, offset) = config.decode(field(0, 8));
                for word in 0..field(16, 4) / 4 {
                    cards.lock()[index].write(bar, offset + 4 * word, (field(8, 8) >> (32 * word)) as u32);
                }
            }
            BUS_RESET => {
                config.reset();
                if function == 0 {
                    cards.reset(index);
                }
            }
            // The other messages tell of the rig's RAM and interrupts, which these cards do not use. They need no
            // reply.
            _ => continue,
        }
        qemu.write_all(&[REPLY, 8, answer].map(u64::to_le_bytes).concat())?;
    }
}
