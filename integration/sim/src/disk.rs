//! A disk that keeps only what was synced, and any part of the rest.

use std::io;
use std::sync::{Arc, Mutex};

use redb::{BackendError, StorageBackend};

use crate::chance;

#[derive(Debug, Clone, Default)]
pub struct Disk(Arc<Mutex<Platter>>);

#[derive(Debug, Default)]
struct Platter {
    bytes: Vec<u8>,
    /// What each write since the last sync replaced, and where.
    replaced: Vec<(usize, Vec<u8>)>,
    is_failing: bool,
}

impl Disk {
    /// From now on no sync succeeds.
    pub fn fail(&self) {
        self.0.lock().unwrap().is_failing = true;
    }

    /// What a power cut at this moment would leave.
    pub fn after_power_cut(&self) -> Self {
        let platter = self.0.lock().unwrap();
        let mut bytes = platter.bytes.clone();
        for (offset, old) in platter.replaced.iter().rev().filter(|_| chance::one_in(2)) {
            bytes.iter_mut().skip(*offset).zip(old).for_each(|(byte, old)| *byte = *old);
        }
        Self(Arc::new(Platter { bytes, ..Platter::default() }.into()))
    }
}

fn past_the_end() -> BackendError {
    io::Error::from(io::ErrorKind::UnexpectedEof).into()
}

impl StorageBackend for Disk {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.0.lock().unwrap().bytes.len() as u64)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let platter = self.0.lock().unwrap();
        out.copy_from_slice(platter.bytes.get(offset as usize..offset as usize + out.len()).ok_or_else(past_the_end)?);
        Ok(())
    }

    fn set_len(&self, length: u64) -> Result<(), BackendError> {
        let (bytes, length) = (&mut self.0.lock().unwrap().bytes, length as usize);
        bytes.truncate(length);
        // `resize` fills byte by byte in a debug build.
        bytes.append(&mut vec![0; length - bytes.len()]);
        Ok(())
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        let mut platter = self.0.lock().unwrap();
        if platter.is_failing {
            return Err(io::Error::other("the simulated disk has failed").into());
        }
        platter.replaced.clear();
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        let (Platter { bytes, replaced, .. }, offset) = (&mut *self.0.lock().unwrap(), offset as usize);
        let place = bytes.get_mut(offset..offset + data.len()).ok_or_else(past_the_end)?;
        replaced.push((offset, place.to_vec()));
        place.copy_from_slice(data);
        Ok(())
    }
}
