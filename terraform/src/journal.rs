//! A journal of the create requests that Terraform may not have recorded. After a `kill -9`, the next apply finds the
//! request's id here, and so gets the same resource instead of a second one.
//!
//! An entry is a file named KEY.REQUEST_ID, which is locked while a process works on it. Once the cloud has answered,
//! the file holds the resource's type, tenant and id.

use std::cell::RefCell;
use std::env;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use gpucloud_common::hash::sha256;
use gpucloud_common::{files, ids};

pub struct HistoryBuffer {
    directory: PathBuf,
    /// The entries whose resource ids Terraform has been given. They stay locked until Terraform ends.
    answered: RefCell<Vec<Entry>>,
}

pub struct Entry {
    path: PathBuf,
    file: File,
    pub request_id: [u8; 16],
}

fn digest(parts: &[&[u8]]) -> String {
    hex::encode(&sha256(&parts.join(&0))[..16])
}

impl Entry {
    /// Locks an existing entry. Returns `None` if another process holds the lock.
    fn claim(path: PathBuf) -> Option<Self> {
        let request_id = hex::decode(path.extension()?.as_encoded_bytes()).ok()?.try_into().ok()?;
        let file = File::options().append(true).open(&path).ok().filter(|file| file.try_lock().is_ok())?;
        Some(Self { path, file, request_id })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the type, the tenant and the id of the created resource, if the cloud's answer was recorded.
    pub fn outcome(&self) -> Option<[String; 3]> {
        Vec::from_iter(fs::read_to_string(&self.path).ok()?.lines().take(3).map(String::from)).try_into().ok()
    }

    pub fn record_outcome(&mut self, outcome: [&str; 3]) {
        // A failure is ignored, because the request id still finds the resource for as long as the cloud remembers that
        // id.
        self.file.write_all((outcome.join("\n") + "\n").as_bytes()).ok();
    }

    pub fn remove(self) -> io::Result<()> {
        fs::remove_file(self.path)
    }
}

impl HistoryBuffer {
    /// Opens the journal of the current workspace. Each cloud and user has its own, because request ids belong to a
    /// user.
    pub fn open(cloud_id: &str, user: &str) -> Self {
        let data =
            PathBuf::from(env::var_os("TF_DATA_DIR").filter(|value| !value.is_empty()).unwrap_or(".terraform".into()));
        let workspace = env::var("TF_WORKSPACE").ok().filter(|value| !value.is_empty());
        let workspace = workspace.or_else(|| fs::read_to_string(data.join("environment")).ok());
        let scope = digest(&[workspace.as_deref().unwrap_or("default").trim(), cloud_id, user].map(str::as_bytes));
        Self { directory: data.join("gpucloud-pending").join(scope), answered: RefCell::default() }
    }

    /// Locks and returns the entries whose names begin with `prefix`, and that no running process holds.
    pub fn abandoned(&self, prefix: &str) -> impl Iterator<Item = Entry> {
        let files = fs::read_dir(&self.directory).into_iter().flatten().flatten();
        let paths =
            files.filter(move |file| file.file_name().to_string_lossy().starts_with(prefix)).map(|file| file.path());
        paths.filter_map(Entry::claim)
    }

    pub fn key(type_name: &str, request: &[u8]) -> String {
        digest(&[type_name.as_bytes(), request])
    }

    pub fn begin(&self, key: &str) -> io::Result<Entry> {
        let request_id = ids::random();
        let path = self.directory.join(format!("{key}.{}", hex::encode(request_id)));
        files::create_private_dir(&self.directory)?;
        let file = File::create_new(&path)?;
        file.lock().map(|()| Entry { path, file, request_id })
    }

    pub fn keep_until_closed(&self, entry: Entry) {
        self.answered.borrow_mut().push(entry);
    }

    /// Removes the entries for a resource that Terraform's state is known to have.
    pub fn forget(&self, id: &str) {
        for entry in self.abandoned("") {
            if entry.outcome().is_some_and(|[.., known]| known == id) {
                entry.remove().ok();
            }
        }
    }

    /// Removes the answered entries. Terraform has ended normally, and so has recorded every answer.
    pub fn close(&self) {
        for entry in self.answered.take() {
            entry.remove().ok();
        }
    }
}
