//! The creations that have been asked for and that Terraform may not have recorded. After a `kill -9`, the next apply
//! finds its request id here, and so gets the same object instead of a second one.
//!
//! An entry is a file named KEY.REQUEST_ID, which is locked while a process works on it. Once the cloud has answered, it
//! holds the type, the tenant and the id.

use std::cell::RefCell;
use std::env;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use gpucloud_common::hash::sha256;
use gpucloud_common::{files, ids};

pub struct Journal {
    directory: PathBuf,
    /// Those whose ids Terraform has been given.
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
    /// `None` if another has it.
    fn claim(path: PathBuf) -> Option<Self> {
        let request_id = hex::decode(path.extension()?.as_encoded_bytes()).ok()?.try_into().ok()?;
        let file = File::options().append(true).open(&path).ok().filter(|file| file.try_lock().is_ok())?;
        Some(Self { path, file, request_id })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The type, the tenant and the id.
    pub fn outcome(&self) -> Option<[String; 3]> {
        Vec::from_iter(fs::read_to_string(&self.path).ok()?.lines().take(3).map(String::from)).try_into().ok()
    }

    pub fn note(&mut self, outcome: [&str; 3]) {
        // Without it the request id still finds the object, for as long as the cloud keeps that.
        self.file.write_all((outcome.join("\n") + "\n").as_bytes()).ok();
    }

    pub fn remove(self) -> io::Result<()> {
        fs::remove_file(self.path)
    }
}

impl Journal {
    /// That of the present workspace. Request ids are a user's.
    pub fn open(cloud_id: &str, user: &str) -> Self {
        let data = PathBuf::from(env::var_os("TF_DATA_DIR").filter(|it| !it.is_empty()).unwrap_or(".terraform".into()));
        let workspace = env::var("TF_WORKSPACE").ok().filter(|it| !it.is_empty());
        let workspace = workspace.or_else(|| fs::read_to_string(data.join("environment")).ok());
        let scope = digest(&[workspace.as_deref().unwrap_or("default").trim(), cloud_id, user].map(str::as_bytes));
        Self { directory: data.join("gpucloud-pending").join(scope), answered: RefCell::default() }
    }

    /// Those that no living process has, and whose names begin with `prefix`.
    pub fn abandoned(&self, prefix: &str) -> impl Iterator<Item = Entry> {
        let files = fs::read_dir(&self.directory).into_iter().flatten().flatten();
        let paths =
            files.filter(move |file| file.file_name().to_string_lossy().starts_with(prefix)).map(|it| it.path());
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

    /// The state has that object.
    pub fn forget(&self, id: &str) {
        self.abandoned("")
            .filter(|entry| entry.outcome().is_some_and(|[.., known]| known == id))
            .for_each(|entry| drop(entry.remove()));
    }

    /// Terraform has ended in good order, and so has recorded all answers.
    pub fn close(&self) {
        self.answered.take().into_iter().for_each(|entry| drop(entry.remove()));
    }
}
