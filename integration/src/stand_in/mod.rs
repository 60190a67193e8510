//! Stand-ins for real GPUs, for the rig. Each is a PCI device with a real card's ids, BAR sizes and registers, which
//! this process emulates for the rig's QEMU. A test can therefore count a card's resets and look into its memory.

mod config_space;
pub mod driver;
mod firmware;
mod gpu;
mod memory;
pub mod models;
mod proxy;

use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

pub use gpu::Gpu;
pub use models::Model;

/// The cards of one server. Card N, counted from 0, is at the PCI address 0000:0(N+1):00.0 of the rig.
#[derive(Clone)]
pub struct Cards(Arc<Mutex<Vec<Gpu>>>);

impl Cards {
    pub fn new(models: &[Model]) -> Self {
        Self(Arc::new(Mutex::new(models.iter().map(Gpu::new).collect())))
    }

    pub fn lock(&self) -> MutexGuard<'_, Vec<Gpu>> {
        self.0.lock().unwrap()
    }

    /// Starts to serve the cards. Returns QEMU's options for them, and the sockets that QEMU must inherit.
    pub(crate) fn plug_in(&self) -> (String, Vec<OwnedFd>) {
        let mut options = String::new();
        let mut sockets = Vec::new();
        let models: Vec<Model> = self.lock().iter().map(|gpu| gpu.model).collect();
        for (index, model) in models.iter().enumerate() {
            options += &format!("-device pcie-root-port,id=port{index},chassis={} ", index + 1);
            for function in 0..model.functions() {
                let (ours, theirs) = UnixStream::pair().unwrap();
                options += &format!(
                    "-device x-pci-proxy-dev,fd={},bus=port{index},addr=0.{function},multifunction=on ",
                    theirs.as_raw_fd()
                );
                sockets.push(theirs.into());
                let cards = self.clone();
                thread::spawn(move || proxy::serve(ours, &cards, index, function));
            }
        }
        (options, sockets)
    }

    fn reset(&self, index: usize) {
        let mut gpus = self.lock();
        gpus[index].reset();
        if gpus[index].model.is_in_hive {
            gpus.iter_mut().for_each(Gpu::restart_firmware);
        }
    }
}
